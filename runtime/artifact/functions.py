"""An artifact's functions: one `jax.export` program for each bucket, over flat lists of arrays."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import export

from tomlm.core.contract.compiled import Adapters, Cache, CompiledSpec, StepInput, Weights
from tomlm.core.contract.manifest import Bucket, Phase
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.runtime.artifact.folder import COMPILE_AGAIN
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.step import READ_ROWS

FUNCTIONS = "functions"


def write_functions(
    artifact: Path,
    compiled: CompiledSpec,
    target: str | None,
    pages: tuple[int, ...] | None,
    advance: Callable[[int, int], None],
) -> None:
    """With no `pages`, the programs serve a pool of any size."""
    manifest = compiled.manifest
    ours = [library.target(handler) for handler in library.HANDLERS]
    checks = [export.DisabledSafetyCheck.custom_call(name) for name in ours if manifest.kernels.platform == "cpu"]
    placement = Placement(manifest, TARGETS[target].abstract_mesh(manifest.ep, manifest.tp) if target else None)
    programs = list(_programs(compiled, placement, pages))
    (artifact / FUNCTIONS).mkdir()
    with placement.tracing(), _no_source_locations():
        for index, (name, function, arguments) in enumerate(programs):
            advance(index, len(programs))
            leaves, tree = jax.tree.flatten(arguments)
            flat = _flat(function, tree)
            program = export.export(flat, platforms=[manifest.kernels.platform], disabled_checks=checks)(*leaves)
            (artifact / name).write_bytes(program.serialize())
    advance(len(programs), len(programs))


class StoredFunctions:
    """`prefill`, `decode` and `head`. For shapes that no stored program takes, they turn to `lowered_again`."""

    def __init__(self, artifact: Path, files: Sequence[str], lowered_again: Callable[[], CompiledSpec]) -> None:
        self._artifact = artifact
        self._files = frozenset(files)
        self._lowered_again = lowered_again

    def prefill(self, weights: Weights, adapters: Adapters, cache: Cache, step: StepInput) -> tuple[jax.Array, Cache]:
        return self._forward("prefill", weights, adapters, cache, step)

    def decode(self, weights: Weights, adapters: Adapters, cache: Cache, step: StepInput) -> tuple[jax.Array, Cache]:
        return self._forward("decode", weights, adapters, cache, step)

    def head(self, weights: Weights, rows: jax.Array, live: jax.Array) -> jax.Array:
        results = self._call(_head_file(len(rows)), weights, rows, live)
        return self._lowered_again().head(weights, rows, live) if results is None else results[0]

    def _forward(
        self, phase: Phase, weights: Weights, adapters: Adapters, cache: Cache, step: StepInput
    ) -> tuple[jax.Array, Cache]:
        bucket = Bucket(phase=phase, tokens=len(step.tokens), sequences=len(step.lengths))
        results = self._call(_step_file(bucket), weights, adapters, cache, step)
        if results is None:
            compiled = self._lowered_again()
            return (compiled.decode if phase == "decode" else compiled.prefill)(weights, adapters, cache, step)
        return results[0], jax.tree.unflatten(jax.tree.structure(cache), results[1:])

    def _call(self, name: str, *arguments: Any) -> list[jax.Array] | None:
        if name not in self._files:
            return None
        try:
            program = export.deserialize(bytearray((self._artifact / name).read_bytes()))
        except Exception:  # A malformed flatbuffer can raise anything.
            raise TomlmError(f"{self._artifact / name} is damaged. Use --relower. Or: {COMPILE_AGAIN}") from None
        leaves = jax.tree.leaves(arguments)
        if len(leaves) != len(program.in_avals) or not all(map(_fits, leaves, program.in_avals)):
            return None
        return list(program.call(*leaves))


@contextlib.contextmanager
def _no_source_locations() -> Iterator[None]:
    """They would tell whoever gets the artifact the paths on this machine."""
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)


def _fits(array: jax.Array, wanted: Any) -> bool:
    if (array.ndim, array.dtype) != (wanted.ndim, wanted.dtype):
        return False
    return all(
        export.is_symbolic_dim(want) or size == want for size, want in zip(array.shape, wanted.shape, strict=True)
    )


def _step_file(bucket: Bucket) -> str:
    return f"{FUNCTIONS}/{bucket.phase}-{bucket.tokens}x{bucket.sequences}.stablehlo"


def _head_file(rows: int) -> str:
    return f"{FUNCTIONS}/head-{rows}.stablehlo"


def _flat(function: Callable[..., Any], tree: Any) -> Any:
    return jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves))))


def _programs(
    compiled: CompiledSpec, placement: Placement, pages: tuple[int, ...] | None
) -> Iterator[tuple[str, Callable[..., Any], Any]]:
    manifest = compiled.manifest

    def integers(*shape: int) -> Any:
        return placement.abstract(shape, np.int32)

    symbols: Any = export.symbolic_shape(",".join(f"pages{index}" for index in range(len(manifest.cache_groups))))
    weights, adapters = placement.abstract_weights(), placement.abstract_adapters()
    cache = placement.abstract_cache(pages or symbols)
    for bucket in manifest.buckets:
        each = integers(bucket.sequences)
        tables = tuple(integers(bucket.sequences, group.table_width) for group in manifest.cache_groups)
        step = StepInput(integers(bucket.tokens), integers(bucket.sequences + 1), each, each, tables, each)
        forward = compiled.decode if bucket.phase == "decode" else compiled.prefill
        yield _step_file(bucket), forward, (weights, adapters, cache, step)
    for rows in sorted({READ_ROWS, *(bucket.sequences for bucket in manifest.buckets)}):
        hidden = placement.abstract((rows, manifest.hidden_size), placement.kernels.activation_dtype)
        yield _head_file(rows), compiled.head, (weights, hidden, integers())
