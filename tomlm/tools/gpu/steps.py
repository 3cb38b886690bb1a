"""Compile one of the engine's own steps for a card that is not there. No weight is read."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Bucket, Manifest, Phase
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.cuda import driver
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.runtime.execute.drafting import lower_draft
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.step import lower_step
from tomlm.runtime.pooling import lower_pool
from tomlm.tools.gpu.launches import Launches


@dataclasses.dataclass(frozen=True)
class StepReport:
    """What XLA made of one step, sampler included. Sizes are for one device."""

    tokens: int
    cache_bytes: int
    aliased_bytes: int
    """The size of the arguments that are updated in place."""
    scratch_bytes: int
    launches: int
    graphs: int
    launches_outside_graphs: int


def bucket_for(manifest: Manifest, phase: Phase, tokens: int | None = None) -> Bucket:
    """The smallest bucket that holds this many tokens. If `tokens` is None, the largest bucket."""
    buckets = [bucket for bucket in manifest.buckets if bucket.phase == phase]
    if tokens is None:
        return buckets[-1]
    if not 1 <= tokens <= buckets[-1].tokens:
        raise TomlmError(f"A {phase} step holds from 1 to {buckets[-1].tokens} tokens, not {tokens}.")
    return next(bucket for bucket in buckets if bucket.tokens >= tokens)


def compile_step(
    compiled: CompiledSpec, target: str, bucket: Bucket, pages: tuple[int, ...], drafts: bool = False
) -> tuple[StepReport, jax.stages.Compiled]:
    """Compile a bucket's step for a card. With `drafts`, compile the program that drafts after that decode step."""
    manifest = compiled.manifest
    if not driver.has_cuda_build():
        raise TomlmError(
            f"Compiling for the {target} needs the CUDA build of JAX, though no GPU. "
            "Install tomlm[cuda], on Linux with Python 3.12 or later."
        )
    placement = Placement(manifest, TARGETS[target].mesh(manifest.ep, manifest.tp))
    with tempfile.TemporaryDirectory() as folder, no_compilation_cache():
        if bucket.phase == "pool":
            lowered = lower_pool(compiled, bucket, placement)
        elif drafts:
            lowered = lower_draft(compiled, bucket, pages, placement)
        else:
            lowered = lower_step(compiled, bucket, pages, placement)
        program = placement.compile(lowered, {"xla_dump_to": folder})
        # XLA writes the first file only if it has put something in a graph.
        with_graphs = list(Path(folder).glob("*.thunk_sequence_after_thunk_passes.txt"))
        (thunks,) = with_graphs or Path(folder).glob("*.thunk_sequence.txt")
        launches = Launches.read(thunks.read_text())
    memory: Any = program.memory_analysis()
    report = StepReport(
        tokens=bucket.tokens,
        cache_bytes=cache_bytes(manifest, pages),
        aliased_bytes=memory.alias_size_in_bytes,
        scratch_bytes=memory.temp_size_in_bytes,
        launches=launches.total,
        graphs=launches.graphs,
        launches_outside_graphs=launches.outside_graphs,
    )
    return report, program


def cache_bytes(manifest: Manifest, pages: tuple[int, ...]) -> int:
    return sum(group.page_bytes * count for group, count in zip(manifest.cache_groups, pages, strict=True))


@contextlib.contextmanager
def no_compilation_cache() -> Iterator[None]:
    """Turn JAX's cache off. A hit would leave no record of the launches, and no card has tuned these programs."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        reset_cache()
