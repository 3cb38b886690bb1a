"""How much faster a small DeepSeek-V3.2 decodes with its indexer than with dense attention, by length of context.

The dense rival is the same model as a `deepseek_v3`, on the tuned attention kernel. Weights and caches are random, and
the two take turns in one process. A step is the forward pass and the head.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.contract.manifest import CacheGroup, PageArray
from tomlm.core.contract.programs import block_table
from tomlm.core.options import CompileOptions
from tomlm.runtime.execute.placement import Placement

# DeepSeek-V3.2 with an eighth of its heads, index heads and hidden size, and four dense layers.
SIZES = {
    "vocab_size": 8192,
    "hidden_size": 896,
    "intermediate_size": 2304,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 192,
    "max_position_embeddings": 163_840,
}
INDEXER = {"index_n_heads": 8, "index_head_dim": 128, "index_topk": 2048}
CONFIGS = {"dense": SIZES | {"model_type": "deepseek_v3"}, "indexed": SIZES | INDEXER | {"model_type": "deepseek_v32"}}


def random_pages(group: CacheGroup, array: PageArray, random: np.random.Generator) -> jax.Array:
    values = random.standard_normal((group.table_width, *array.shape), np.float32)
    is_bfloat16 = array.dtype == "uint16"
    return jax.numpy.array((values.view(np.uint32) >> 16).astype(np.uint16) if is_bfloat16 else values)


def decoder(config: dict[str, Any], longest: int, dtype: Any) -> Callable[[int], float]:
    """Return a function that decodes one token at a length of context, and gives the seconds that it took."""
    options = CompileOptions(random_weights=True, dtype=dtype, max_context=longest, max_sequences=1)
    model = compile_model(Source(config), options)
    groups, random = model.manifest.cache_groups, np.random.default_rng(0)
    weights = Placement(model.manifest).weights(model.read_weight, lambda *_: None)
    cache = tuple(tuple(random_pages(group, array, random) for array in group.arrays) for group in groups)
    tables = {block_table(index): random.permutation(group.table_width)[None] for index, group in enumerate(groups)}

    @functools.partial(jax.jit, donate_argnames="cache")
    def step(weights: Any, cache: Any, inputs: Any) -> Any:
        outputs, cache = model.functions["decode"](weights, {}, cache, inputs)
        return model.functions["head"](weights, {}, (), outputs | {"live": inputs["offsets"][1]})[0], cache

    def decode(length: int) -> float:
        nonlocal cache
        inputs = {
            "tokens": [7],
            "offsets": [0, 1],
            "lengths": [length],
            "total_lengths": [length],
            "adapter_slots": [-1],
        }
        arrays = {name: np.asarray(value, np.int32) for name, value in (inputs | tables).items()}
        start = time.perf_counter()
        _, cache = jax.block_until_ready(step(weights, cache, arrays))
        return time.perf_counter() - start

    return decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, nargs="+", default=[2048, 8192, 32_768])
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--steps", type=int, default=20, help="Figures are medians over this many.")
    arguments = parser.parse_args()
    decoders = {name: decoder(config, max(arguments.context), arguments.dtype) for name, config in CONFIGS.items()}
    for length in arguments.context:
        turns = [{name: decode(length) for name, decode in decoders.items()} for _ in range(1 + arguments.steps)]
        dense, indexed = (1000 * statistics.median(turn[name] for turn in turns[1:]) for name in CONFIGS)
        figures = {"dense_ms": dense, "indexed_ms": indexed, "ratio": dense / indexed}
        print(json.dumps({"context": length} | {name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
