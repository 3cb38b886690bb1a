"""Time each kind of layer on the CPU, against the floor that its active bytes and its operations set.

docs/performance/layers.md gives the method.
"""

import argparse
import dataclasses
import functools
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.cpu.machine import measure_limits
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.contract.programs import block_table
from tomlm.core.kernels.cpu.tiling import aligned_bytes
from tomlm.core.options import CompileOptions
from tomlm.runtime.execute.placement import Placement

LAYERS = 4
TOKENS = {"decode": 1, "prefill": 128}
COLD_BYTES = 256 << 20
"""Copies of the layers take turns until they have read this much, so that none finds its weights in the cache."""


@dataclasses.dataclass(frozen=True)
class Work:
    bytes: float = 0
    operations: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.operations + other.operations)


def attention(keys: int, heads: int, cached: int, multiplied: int) -> Work:
    """Each key has `cached` numbers in bfloat16, and each head multiplies `multiplied` of them."""
    return Work(2 * keys * cached, 2 * keys * heads * multiplied)


def state(elements: int, operations_each: int) -> Work:
    """A state is float32, and is both read and written."""
    return Work(8 * elements, elements * operations_each)


@dataclasses.dataclass(frozen=True)
class Kind:
    config: dict[str, Any]
    mixing: Work
    """What one layer does for one token, besides multiplying by its weights."""
    context: int = 1024


SIZES = {"vocab_size": 1024, "hidden_size": 1024, "num_hidden_layers": LAYERS, "max_position_embeddings": 16_384}
FFN = {"intermediate_size": 3072}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8}
LATENT = FFN | {"num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": LAYERS}
LINEAR = {"layer_types": ["linear_attention"] * LAYERS}
INDEXER = {"index_n_heads": 16, "index_head_dim": 128}
STREAMS = {
    "model_type": "deepseek_v4",
    "num_attention_heads": 16,
    "q_lora_rank": 256,
    "o_groups": 2,
    "num_hash_layers": 0,
}
STREAMS |= {"o_lora_rank": 1024, "n_routed_experts": 16, "moe_intermediate_size": 512}
WINDOW = attention(128, 16, 512, 1024)

KINDS = {
    "dense": Kind({"model_type": "qwen3", "head_dim": 128} | HEADS | FFN, attention(1024, 16, 2048, 256)),
    "latent": Kind({"model_type": "deepseek_v3", "q_lora_rank": 384} | LATENT, attention(1024, 16, 576, 1088)),
    "routed": Kind(
        {"model_type": "granitemoe", "num_local_experts": 32, "num_experts_per_tok": 8, "intermediate_size": 512}
        | HEADS,
        attention(1024, 16, 1024, 128),
    ),
    "convolution": Kind(
        {"model_type": "lfm2", "intermediate_size": 6656, "layer_types": ["conv"] * LAYERS} | HEADS, state(2 * 1024, 3)
    ),
    "delta": Kind(
        {"model_type": "qwen3_5_text", "linear_num_value_heads": 16} | LINEAR | FFN,
        state(16 * 128 * 128, 7) + state(3 * 6144, 3),
    ),
    "channel-delta": Kind(
        {"model_type": "kimi_linear", "linear_num_heads": 16} | LINEAR | LATENT,
        state(16 * 128 * 128, 7) + state(3 * 6144, 3),
    ),
    "mamba": Kind({"model_type": "mamba"}, state(2048 * 16, 7) + state(3 * 2048, 3)),
    "mamba2": Kind(
        {"model_type": "mamba2", "num_heads": 32, "n_groups": 1}, state(32 * 64 * 128, 5) + state(3 * 2304, 3)
    ),
    "rwkv": Kind({"model_type": "rwkv"}, state(4 * 1024, 5)),
    "indexed": Kind(
        {"model_type": "deepseek_v32", "q_lora_rank": 384} | LATENT | INDEXER,
        attention(8192, 16, 128, 128) + attention(2048, 16, 576, 1088),
        context=8192,
    ),
    "streams": Kind(STREAMS | {"compress_ratios": [0] * LAYERS}, WINDOW),
    "compressed": Kind(
        STREAMS | INDEXER | {"compress_ratios": [4] * LAYERS},
        WINDOW + attention(2048, 16, 128, 128) + attention(512, 16, 512, 1024),
        context=8192,
    ),
}


class Layers:
    """Some copies of one kind's layers, with random weights and caches."""

    def __init__(self, kind: Kind, quantize: Any) -> None:
        longest = kind.context + TOKENS["prefill"]
        options = CompileOptions(
            random_weights=True, dtype="bfloat16", quantize=quantize, max_context=longest, max_sequences=1
        )
        self.kind, self.model = kind, compile_model(Source(SIZES | kind.config), options)
        self.placement, self.random = Placement(self.model.manifest), np.random.default_rng(0)
        weights = self.placement.weights(self.model.read_weight, lambda *_: None)
        copies = range(math.ceil(COLD_BYTES / self.work("decode").bytes))
        self.weights = [jax.tree.map(_copy, weights) for _ in copies]
        cache = self._random_cache()
        self.caches = [jax.tree.map(jax.numpy.array, cache) for _ in copies]
        self.program = functools.cache(self._compile)

    def work(self, phase: str) -> Work:
        """The least that a step must read and compute. A prompt's tokens reach every expert between them."""
        config, tokens, total = self.kind.config, TOKENS[phase], Work()
        for name, info in self.model.manifest.weights.items():
            if name.startswith("layers."):
                share = config.get("num_experts_per_tok", 6) / info.shape[0] if len(info.shape) == 3 else 1
                total += Work(info.nbytes * min(share * tokens, 1), 2 * math.prod(info.shape) * share * tokens)
        return total + Work(LAYERS * self.kind.mixing.bytes, LAYERS * tokens * self.kind.mixing.operations)

    def seconds(self, phase: str) -> float:
        """The time of one step, as the median over the copies."""
        program, times = self.program(phase), []
        for place, weights in enumerate(self.weights):
            inputs = jax.device_put(self._inputs(phase))
            start = time.perf_counter()
            _, self.caches[place] = jax.block_until_ready(program(weights, {}, self.caches[place], inputs))
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def _compile(self, phase: str) -> jax.stages.Compiled:
        step = jax.jit(self.model.functions[phase], donate_argnums=2)
        return self.placement.compile(step.lower(self.weights[0], {}, self.caches[0], self._inputs(phase)))

    def _inputs(self, phase: str) -> dict[str, np.ndarray]:
        manifest, tokens = self.model.manifest, TOKENS[phase]
        length = self.kind.context + tokens // 2  # So that the middle token has the stated context.
        inputs = {"offsets": [0, tokens], "lengths": [length], "total_lengths": [length], "adapter_slots": [-1]}
        inputs["tokens"] = self.random.integers(manifest.vocab_size, size=tokens).tolist()
        tables = {block_table(index): [range(group.table_width)] for index, group in enumerate(manifest.cache_groups)}
        return {name: np.asarray(value, np.int32) for name, value in (inputs | tables).items()}

    def _random_cache(self) -> Any:
        def fill(pool: jax.ShapeDtypeStruct) -> np.ndarray:
            values = self.random.random(pool.shape, np.float32) - 0.5
            return (values.view(np.uint32) >> 16).astype(np.uint16) if pool.dtype == "uint16" else values

        pages = tuple(group.table_width for group in self.model.manifest.cache_groups)
        return jax.tree.map(fill, self.placement.abstract_cache(pages))


def _copy(array: Any) -> jax.Array:
    """The copy is allocated as a loaded weight is, which decides whether it gets huge pages."""
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return jax.device_put(copy)


def cells(layers: Layers, phase: str, limits: dict[str, float], rounds: int) -> str:
    """One layer's time and floor in microseconds, and their ratio."""
    work = layers.work(phase)
    floor = max(work.bytes / limits["gb_per_second"], work.operations / limits["gflops"]) / 1e9
    layers.seconds(phase)  # The first round compiles.
    seconds = statistics.median(layers.seconds(phase) for _ in range(rounds))
    return f"{seconds / LAYERS * 1e6:,.0f} | {floor / LAYERS * 1e6:,.0f} | {seconds / floor:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--phases", nargs="+", choices=TOKENS, default=list(TOKENS))
    parser.add_argument("--quantize", choices=("int8", "int4", "none"), default="int8")
    parser.add_argument("--rounds", type=int, default=15, help="Of decode. Prefill gets a fifth as many.")
    args = parser.parse_args()
    # Handing a step to another thread and back would add to these few layers what a real model spreads over dozens.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    rounds = {"decode": args.rounds, "prefill": math.ceil(args.rounds / 5)}
    columns = [
        "Kind",
        "GB/s",
        "GFLOP/s",
        *(each for phase in args.phases for each in (f"{phase}, µs", "Floor", "Ratio")),
    ]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.kinds:
            layers = Layers(KINDS[name], None if args.quantize == "none" else args.quantize)
            limits = measure_limits(Path(folder))  # Each time, since a shared machine's bandwidth drifts.
            figures = [f"{limits[each]:.0f}" for each in ("gb_per_second", "gflops")]
            figures += [cells(layers, phase, limits, rounds[phase]) for phase in args.phases]
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
