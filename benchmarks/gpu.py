"""Everything that needs a GPU, in one run with no network: check the kernels and goldens, then time decoding.

Each part runs in a process of its own, so that it has the card to itself, and the whole ends within `--minutes`.
"""

import argparse
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tomlm.core.kernels.cuda import MEMORY_FRACTION

ROOT = Path(__file__).resolve().parent.parent
MODELS = [ROOT / "benchmarks/configs" / name for name in ("llama-3.2-1b", "llama-3.1-8b")]
GOLDENS = ["llama", "gpt2", "gpt_neox", "deepseek_v3", "gpt_oss"]
TOY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
PROMPT_TOKENS, SHORT, LONG = 32, 8, 136
CONTEXT = 256

Generate = Callable[[list[list[int]], int], object]
"""Continue each prompt greedily by exactly so many tokens."""


def check(toy: bool) -> dict:
    """Print a line for each check. Returns how many failed, and the bytes a second that the device can read."""
    import jax
    import jax.numpy as jnp

    from tomlm.authoring.compare import GoldenMismatch, check_golden
    from tomlm.core.formats.matrix import Matrix
    from tomlm.core.kernels.choice import choose_kernels
    from tomlm.core.kernels.cuda.trials import AttentionTrial, MatrixTrial, failure
    from tomlm.core.kernels.operands import AttentionShape

    problems = []

    def note(name: str, problem: str | None) -> None:
        print(f"{'FAILED' if problem else 'ok':6} {name}{f': {problem}' if problem else ''}", flush=True)
        problems.append(problem)

    kernels = choose_kernels("bfloat16")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {kernels.name} kernels")
    if kernels.name == "hopper":
        shapes = [
            AttentionShape(32, 8, 128, 128, 128**-0.5, "bfloat16"),
            AttentionShape(64, 8, 64, 64, 64**-0.5, "bfloat16", window=128, sinks=True),
            AttentionShape(16, 8, 256, 256, 256**-0.5, "bfloat16", cap=50.0, alibi=True),
            AttentionShape(16, 1, 576, 512, 192**-0.5, "bfloat16", latent=True),
        ]
        for shape, decoding in itertools.product(shapes, (True, False)):
            trial = AttentionTrial(shape, decoding)
            note(f"{trial.kernel}, head size {shape.key_dim}", failure(trial, kernels))
        dense = [((320, 4096), *encoding) for encoding in (("int8", 32), ("int4", 32), ("fp8", 4096))]
        stacks = [((4, 320, 2048), "plain", 0), ((4, 320, 2048), "fp8", 128), ((4, 320, 2880), "fp4", 32)]
        for trial in itertools.starmap(MatrixTrial, dense + stacks):
            note(trial.kernel, failure(trial, kernels))

    exact, x = choose_kernels("float32"), jnp.full((128, 128), 1 + 2**-12)
    identity = exact.tile(Matrix.plain(jax.device_get(jnp.eye(128))))
    note("float32 is not TF32", None if (exact.linear(x, identity, jnp.int32(128)) == x).all() else "bits were lost")

    for name in GOLDENS[: 1 if toy else None]:
        try:
            check_golden(ROOT / "tests/goldens" / f"{name}.json")
            note(f"golden {name}", None)
        except GoldenMismatch as mismatch:
            note(f"golden {name}", str(mismatch))

    array, read = jnp.ones(2**22 if toy else 2**30), jax.jit(jnp.sum)
    seconds = min(timed(lambda: jax.block_until_ready([read(array) for _ in range(10)])) for _ in range(4))
    return {"failures": sum(map(bool, problems)), "bandwidth": 10 * array.nbytes / seconds}


def load_tomlm(folder: Path, batch: int) -> Generate:
    import tomlm

    model = tomlm.load(folder, random_weights=True, max_context=CONTEXT, max_sequences=batch)
    return lambda prompts, count: model.generate(prompts, max_new_tokens=count, temperature=0, ignore_eos=True)


def load_transformers(folder: Path, batch: int) -> Generate:
    import torch
    import transformers

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def generate(prompts: list[list[int]], count: int) -> object:
        ids = torch.tensor(prompts, device=model.device)
        # On a GPU a static cache turns on torch.compile, with CUDA graphs. One cache size keeps it to one compilation.
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache_implementation="static",
            do_sample=False,
            max_new_tokens=LONG,
            min_new_tokens=LONG,
            pad_token_id=0,
            stopping_criteria=[transformers.MaxLengthCriteria(PROMPT_TOKENS + count)],
        ).tolist()

    return generate


def load_vllm(folder: Path, batch: int) -> Generate:
    import vllm

    model = vllm.LLM(
        str(folder), load_format="dummy", skip_tokenizer_init=True, max_model_len=CONTEXT, max_num_seqs=batch
    )
    return lambda prompts, count: model.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False),
        use_tqdm=False,
    )


ENGINES = {"tomlm": load_tomlm, "transformers": load_transformers, "vllm": load_vllm}


def decode_rates(engine: str, folder: str, batches: list[int]) -> list[float]:
    """Tokens a second at each batch size. A short run's time is taken from a long one's, which leaves out prefill."""
    generate, fresh = ENGINES[engine](Path(folder), max(batches)), itertools.count()

    def seconds(batch: int, count: int) -> float:
        # No two prompts begin alike, so no engine's prefix cache helps.
        prompts = [[*divmod(next(fresh), 200), *range(PROMPT_TOKENS - 2)] for _ in range(batch)]
        return timed(lambda: generate(prompts, count))

    rates = []
    for batch in batches:
        short, long = (min(seconds(batch, count) for _ in range(3)) for count in (SHORT, LONG))
        rates.append(batch * (LONG - SHORT) / (long - short))
    return rates


def step_bytes(config: dict, batch: int) -> int:
    """What a decode step of a Llama must read in bfloat16: the layers, the head, and the cache at its mean length."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    queries, keys = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    weights = hidden * (layers * (2 * queries + 2 * keys + 3 * config["intermediate_size"]) + config["vocab_size"])
    return 2 * (weights + batch * layers * 2 * keys * (PROMPT_TOKENS + (SHORT + LONG) // 2))


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_own_process(deadline: float, function: Callable, *arguments: object):
    """The function's result, or else a string that says why there is none."""
    with tempfile.NamedTemporaryFile("r") as result:
        command = [sys.executable, __file__, "--call", json.dumps([result.name, function.__name__, *arguments])]
        settings = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
        if "XLA_CLIENT_MEM_FRACTION" not in settings:  # JAX's own 75% of a 24 GB card is too little for the 8B model.
            settings.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
        try:
            status = subprocess.run(command, env=settings, timeout=max(deadline - time.monotonic(), 0)).returncode
        except subprocess.TimeoutExpired:
            return "out of time"
        return f"failed with status {status}" if status else json.load(result)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--toy", action="store_true", help="A model small enough for a CPU.")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        result, function, *arguments = options.call
        Path(result).write_text(json.dumps({"check": check, "decode_rates": decode_rates}[function](*arguments)))
        return 0

    deadline = time.monotonic() + 60 * options.minutes
    checks = in_own_process(deadline, check, options.toy)
    if isinstance(checks, str):
        sys.exit(f"The checks did not finish: {checks}.")
    print(f"Measured bandwidth: {checks['bandwidth'] / 1e9:.0f} GB/s", flush=True)

    lines, failures = [], checks["failures"]
    for engine, model in itertools.product(options.engines, MODELS[: 1 if options.toy else None]):
        config = json.loads((model / "config.json").read_text()) | (TOY if options.toy else {})
        label = f"{'toy' if options.toy else model.name:13} {engine:13}"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            installed = importlib.util.find_spec(engine)
            rates = in_own_process(deadline, decode_rates, engine, folder, options.batches) if installed else None
        if not isinstance(rates, list):
            lines.append(f"{label} {rates or 'not installed'}")
            failures += engine == "tomlm"
            continue
        for batch, rate in zip(options.batches, rates, strict=True):
            share = rate / batch * step_bytes(config, batch) / checks["bandwidth"]
            lines.append(f"{label} batch {batch:2} {rate:8.0f} tok/s {share:5.0%} of bandwidth")
    print(*lines, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
