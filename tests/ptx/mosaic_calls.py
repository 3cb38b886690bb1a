"""Mosaic GPU kernels on the CPU.

XLA compiles each kernel for an absent H100, and Mosaic dumps its PTX and the host code that launches it.
"""

import functools
import importlib.metadata
import json
import math
import os
import tempfile
from pathlib import Path
from unittest import mock

import jax
from jax._src import config
from jax._src.pallas.mpmd import mpmd_map_p
from jax.interpreters import mlir

from tests.ptx import mosaic_host
from tests.ptx.device import lower_to_callback
from tests.ptx.disk_cache import cached
from tomlm.core.kernels.cuda.targets import TARGETS


@functools.cache
def register() -> None:
    mlir.register_lowering(mpmd_map_p, _lower, platform="cpu")


def _lower(context, *operands, **parameters):
    def emulated_kernel(*arrays):
        return mpmd_map_p.bind(*arrays, **parameters)

    mesh = TARGETS["h100"].mesh()
    sharding = jax.NamedSharding(mesh, jax.P())
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding) for aval in context.avals_in]
    # With no tracebacks in it, a kernel's text is the same whoever calls it.
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), config.traceback_in_locations_limit(0):
        lowered = jax.jit(emulated_kernel, keep_unused=True).lower(*shapes)
    key = f"{importlib.metadata.version('jaxlib')} {lowered.as_text()}"
    ptx, host_code = json.loads(cached(key, lambda: json.dumps(_compile(lowered))))
    prepare = functools.partial(mosaic_host.prepare, ptx, host_code)
    return lower_to_callback(context, operands, prepare, dict(parameters["input_output_aliases"]))


def _compile(lowered) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        dumps = {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_HOST_LLVM": "1"}
        # A program that JAX found in its own cache would dump nothing, so it must never get there.
        with mock.patch.dict(os.environ, dumps), config.persistent_cache_min_compile_time_secs(math.inf):
            lowered.compile()
        (ptx,), (host_code,) = Path(folder).glob("*.ptx"), Path(folder).glob("*.ll")
        return ptx.read_text(), host_code.read_text()
