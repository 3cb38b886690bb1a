"""The stages that ask whether the device gives right answers."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.card.models import random_model
from benchmarks.card.stages import ROOT, Result
from tomlm.authoring.compare import GoldenMismatch, check_golden
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.checks.trials import AttentionTrial, KernelTrial, MatrixTrial, disagreement
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.kernels.operands import AttentionShape

PROMPT_LENGTHS = (3, 64, 130)
"""Within a page, exactly a page, and over two."""
NEW_TOKENS = 24


def device() -> Iterator[Result]:
    first, kernels = jax.devices()[0], choose_kernels("bfloat16")
    yield {
        "text": f"{first.device_kind}, jax {jax.__version__}, {kernels.name} kernels",
        "failed": float(jnp.ones(8).sum()) != 8,
        "platform": kernels.platform,
        "usable_bytes": (first.memory_stats() or {}).get("bytes_limit", 0),  # A CPU reports none.
        "backends": [backend.name for backend in kernels.backends],
    }


def float32(goldens: list[str]) -> Iterator[Result]:
    kernels, x = choose_kernels("float32"), jnp.full((128, 128), 1 + 2**-12)
    identity = kernels.tile(Matrix.plain(np.eye(128, dtype=np.float32)))
    is_exact = bool((kernels.linear(x, identity, jnp.int32(128)) == x).all())
    yield {"text": "products are not cut to TF32", "failed": not is_exact}
    for name in goldens:
        try:
            gap = check_golden(ROOT / "tests/goldens" / f"{name}.json", kv_memory="256MiB")
            yield {"text": f"golden {name} is within {gap:.1g}"}
        except GoldenMismatch as mismatch:
            yield {"text": f"golden {name}: {mismatch}", "failed": True}


def attention(shape: dict[str, Any]) -> Iterator[Result]:
    for decoding in (True, False):
        yield _against_twin(AttentionTrial(AttentionShape(**shape), decoding))


def matmul(shape: list[int], encoding: Any, group: int) -> Iterator[Result]:
    yield _against_twin(MatrixTrial.of(Matrix.abstract(tuple(shape), jnp.bfloat16, encoding, group)))


def whole_model(config: dict[str, Any], quantize: str | None) -> Iterator[Result]:
    """Log-probs for the parent to compare. Programs are replayed, and the sampler's loops run.

    Kernels that round differently soon decode different tokens. So only the prompts are the same in every variant,
    and decoding is compared with the same variant's prefill of what it decoded.
    """
    prompts = [[(7 * row + index) % 250 for index in range(size)] for row, size in enumerate(PROMPT_LENGTHS)]
    sizes = {"max_context": 256, "max_sequences": 8, "max_step_tokens": 32, "kv_memory": "512MiB"}
    sampling = {"temperature": 1, "top_k": 50, "top_p": 0.9, "seed": 1}
    with random_model(config, quantize=quantize, **sizes) as model:
        decoded = model.generate(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True, logprobs=True, **sampling)
        whole = [each.prompt_ids + each.token_ids for each in decoded]
        prefilled = model.generate(whole, max_new_tokens=1, logprobs=True)
    yield {
        "text": "ran",
        "prompt": [logprob for each in decoded for logprob in each.prompt_logprobs],
        "decoded": [logprob for each in decoded for logprob in each.token_logprobs],
        "prefilled": [logprob for each in prefilled for logprob in each.prompt_logprobs[-NEW_TOKENS:]],
    }


def _against_twin(trial: KernelTrial) -> Result:
    kernels = choose_kernels("bfloat16")
    verdict = trial.verdict(kernels)
    if verdict.backend != kernels.only:
        return {"text": f"{verdict.operation} is not served, and goes to {verdict}"}
    error = disagreement(trial, kernels)
    text = f"{verdict.operation} is off by {error:.2g}, and {trial.tolerance:.2g} is allowed"
    return {"text": text, "error": error, "failed": not error <= trial.tolerance}
