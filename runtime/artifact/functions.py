"""An artifact's functions: each program, exported with `jax.export` at each size that the runtime calls it with."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import export

from tomlm.core.contract.compiled import Adapters, Arrays, Cache, CompiledSpec, Function, Weights
from tomlm.core.contract.drafter import DRAFT_BEGIN, DRAFT_EXTEND, DRAFT_STEP
from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.programs import Counts, Program
from tomlm.core.contract.tower import IMAGE_PREFILL, TOWER
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.choice import KernelChoice
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.runtime.artifact.folder import COMPILE_AGAIN
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.reads import READ_ROWS

FUNCTIONS = "functions"
_REPAIR = f"Use --relower. Or: {COMPILE_AGAIN}"


def write_functions(
    artifact: Path,
    compiled: CompiledSpec,
    target: str | None,
    pages: tuple[int, ...] | None,
    advance: Callable[[int, int], None],
) -> None:
    """Export each program at each size. With no `pages`, the functions serve a cache of any size."""
    manifest = compiled.manifest
    placement = Placement(manifest, TARGETS[target].abstract_mesh(manifest.ep, manifest.tp) if target else None)
    any_size: Any = export.symbolic_shape(",".join(f"pages{group}" for group in range(len(manifest.cache_groups))))
    weights = placement.abstract_weights()
    state = placement.abstract_adapters(), placement.abstract_cache(any_size if pages is None else pages)
    files = _function_files(manifest)

    (artifact / FUNCTIONS).mkdir()
    with placement.tracing(), _no_source_locations():
        for done, (file, (name, counts)) in enumerate(files.items()):
            advance(done, len(files))
            program = manifest.programs[name]
            inputs = placement.abstract_inputs(program, counts)
            adapters, cache = state if program.stateful else ({}, ())
            function = compiled.functions[name]
            exported = export_function(function, program, manifest.kernels, weights, adapters, cache, inputs)
            (artifact / file).write_bytes(exported.serialize())
    advance(len(files), len(files))


def export_function(
    function: Function, program: Program, choice: KernelChoice, weights: Any, adapters: Any, cache: Any, inputs: Any
) -> export.Exported:
    """Export a program's function for arguments of these shapes."""
    kernels = choice.restore()
    assert kernels is not None
    allowed = [export.DisabledSafetyCheck.custom_call(name) for name in kernels.custom_calls]
    leaves, tree = jax.tree.flatten((weights, adapters, cache, [inputs[port] for port in program.inputs]))
    flat = jax.jit(functools.partial(_call_with_leaves, function, program, tree))
    return export.export(flat, platforms=[choice.platform], disabled_checks=allowed)(*leaves)


def call_exported(
    exported: export.Exported, program: Program, weights: Weights, adapters: Adapters, cache: Cache, inputs: Arrays
) -> tuple[Arrays, Cache]:
    results = exported.call(*jax.tree.leaves((weights, adapters, cache, [inputs[port] for port in program.inputs])))
    outputs = dict(zip(program.outputs, results, strict=False))
    return outputs, jax.tree.unflatten(jax.tree.structure(cache), results[len(outputs) :])


class StoredFunctions:
    """Calls the exported functions. A file is read when a program of its size is first traced."""

    def __init__(self, artifact: Path, listed: Sequence[str], manifest: Manifest) -> None:
        self._artifact, self._manifest = artifact, manifest
        self._files = _function_files(manifest)
        self.is_complete = self._files.keys() <= set(listed)

    def functions(self) -> dict[str, Function]:
        return {name: functools.partial(self._call, name) for name in self._manifest.programs}

    def fixed_pages(self) -> tuple[int, ...] | None:
        """The pages in each cache group that the functions were exported for, or None if they serve any number."""
        manifest = self._manifest
        if not manifest.cache_groups:
            return None
        file, name = next((file, name) for file, (name, _) in self._files.items() if manifest.programs[name].stateful)
        arguments = self._read(file).in_avals
        # The cache's arrays come just before the program's inputs.
        cache_arrays = sum(len(group.arrays) for group in manifest.cache_groups)
        first = len(arguments) - len(manifest.programs[name].inputs) - cache_arrays
        pages = []
        for group in manifest.cache_groups:
            pages.append(arguments[first].shape[-1 - len(group.arrays[0].shape)])
            first += len(group.arrays)
        return None if any(map(export.is_symbolic_dim, pages)) else tuple(pages)

    def _call(
        self, name: str, weights: Weights, adapters: Adapters, cache: Cache, inputs: Arrays
    ) -> tuple[Arrays, Cache]:
        program = self._manifest.programs[name]
        shapes = {port: inputs[port].shape for port in program.inputs}
        file = next(
            file
            for file, (owner, counts) in self._files.items()
            if owner == name and shapes == {port: each.shape for port, each in program.abstract_inputs(counts).items()}
        )
        try:
            return call_exported(self._read(file), program, weights, adapters, cache, inputs)
        except ValueError:
            raise TomlmError(f"{self._artifact / file} does not fit the manifest. {_REPAIR}") from None

    def _read(self, file: str) -> export.Exported:
        try:
            return export.deserialize(bytearray((self._artifact / file).read_bytes()))
        except Exception:  # A malformed flatbuffer can raise anything.
            raise TomlmError(f"{self._artifact / file} is damaged. {_REPAIR}") from None


def _function_files(manifest: Manifest) -> dict[str, tuple[str, Counts]]:
    """For each file, the program that it holds and its size."""
    sizes: list[tuple[str, Counts]] = [(bucket.phase, bucket.counts) for bucket in manifest.buckets]
    if IMAGE_PREFILL in manifest.programs:
        sizes += [(IMAGE_PREFILL, counts) for name, counts in sizes if name == "prefill"]
    if manifest.drafter is not None:
        sizes += [(DRAFT_EXTEND, bucket.counts) for bucket in manifest.buckets]
        decoding = [bucket.counts for bucket in manifest.buckets if bucket.phase == "decode"]
        sizes += itertools.product((DRAFT_BEGIN, DRAFT_STEP), decoding)
    if manifest.tower is not None:
        sizes += [(TOWER, counts) for counts in manifest.tower.buckets]
    files = {f"{FUNCTIONS}/{name}-{each.tokens}x{each.sequences}.stablehlo": (name, each) for name, each in sizes}
    if "head" in manifest.programs:
        for rows in sorted({READ_ROWS, *(bucket.sequences for bucket in manifest.buckets)}):
            files[f"{FUNCTIONS}/head-{rows}.stablehlo"] = ("head", Counts(rows=rows))
    return files


def _call_with_leaves(function: Function, program: Program, tree: Any, *leaves: jax.Array) -> list[jax.Array]:
    """An exported function takes and gives flat lists of arrays, so that the file names none of our classes."""
    weights, adapters, cache, inputs = jax.tree.unflatten(tree, leaves)
    outputs, cache = function(weights, adapters, cache, dict(zip(program.inputs, inputs, strict=True)))
    return jax.tree.leaves(([outputs[port] for port in program.outputs], cache))


@contextlib.contextmanager
def _no_source_locations() -> Iterator[None]:
    """Source locations would tell whoever gets the artifact the paths on this machine."""
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
