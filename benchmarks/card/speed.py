"""The stages that time tomlm."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.card.models import random_model
from benchmarks.card.stages import Result
from benchmarks.card.timing import PROMPT_TOKENS, best_seconds, decode_result, fresh_prompts
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.options import CompileOptions
from tomlm.tools.gpu.report import step_bytes


def bandwidth(size: int) -> Iterator[Result]:
    """How fast the device reads an array of `size` bytes."""
    array, read = jnp.ones(size // 4), jax.jit(jnp.sum)
    rate = 10 * array.nbytes / best_seconds(lambda: jax.block_until_ready([read(array) for _ in range(10)]))
    yield {"text": f"{rate / 1e9:,.0f} GB/s", "bytes_per_second": rate}


def tomlm(
    config: dict[str, Any],
    quantize: Any,
    batches: list[int],
    new_tokens: int,
    long_prompt: int,
    bytes_per_second: float,
) -> Iterator[Result]:
    """Decoding at each batch size, and the prefill of one long prompt. The first batch size comes first of all."""
    options = {"quantize": quantize, "max_context": long_prompt + new_tokens, "max_sequences": max(batches)}
    shapes = compile_model(Source(config), CompileOptions(random_weights=True, dtype="bfloat16", **options))
    with random_model(config, **options) as model:

        def seconds(batch: int, prompt_tokens: int, count: int) -> float:
            settings = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
            return best_seconds(lambda: model.generate(fresh_prompts(batch, prompt_tokens), **settings))

        def decode(batch: int) -> Result:
            result = decode_result(batch, new_tokens, seconds(batch, PROMPT_TOKENS, new_tokens))
            read = step_bytes(shapes, batch, PROMPT_TOKENS + new_tokens // 2)
            share = read / result["step_seconds"] / bytes_per_second
            text = f"{result['text']}, {share:.0%} of bandwidth, {shapes.manifest.kernels.name} kernels"
            return result | {"text": text, "share_of_bandwidth": share}

        yield decode(batches[0])
        prefill = seconds(1, long_prompt, 1)
        yield {"text": f"prefill of {long_prompt:,} tokens, {prefill * 1e3:,.1f} ms", "prefill_seconds": prefill}
        yield from map(decode, batches[1:])
