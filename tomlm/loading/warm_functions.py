"""A model's functions, each traced once for a size and then kept. JAX's own cache keeps what they compile to."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import export

from tomlm.core.contract.compiled import Adapters, Arrays, Cache, Function, Weights
from tomlm.core.contract.manifest import Manifest
from tomlm.core.warm import WarmCache
from tomlm.runtime.artifact.functions import call_exported, export_function


def kept_functions(
    manifest: Manifest, warm: WarmCache, functions: Callable[[], Mapping[str, Function]]
) -> dict[str, Function]:
    """`functions` gives the compiler's own, and is called only for a size that was not kept."""

    def call(name: str, weights: Weights, adapters: Adapters, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        program = manifest.programs[name]
        arguments = weights, adapters, cache, {port: inputs[port] for port in program.inputs}
        sizes = [leaf.shape for leaf in jax.tree.leaves(arguments)]
        file = f"{name}-{hashlib.sha256(repr(sizes).encode()).hexdigest()[:32]}"
        exported = warm.read(file, lambda kept: export.deserialize(bytearray(kept.read())))
        if exported is None:
            shapes: Any = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
            exported = export_function(functions()[name], program, manifest.kernels, *shapes)
            warm.write(file, exported.serialize())
        return call_exported(exported, program, *arguments)

    return {name: functools.partial(call, name) for name in manifest.programs}
