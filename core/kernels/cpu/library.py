"""Find the compiled libraries, and register their handlers with XLA."""

import ctypes
import functools
import importlib
from pathlib import Path

import jax

from tomlm.core.kernels.cpu.cores import thread_count

HANDLERS = (
    "affine_embed",
    "affine_linear",
    "affine_swiglu",
    "attend",  # Only the functions of older artifacts call this.
    "attend_masked",
    "attend_rows",
    "block_linear",
    "convolve",
    "embed",
    "keep_best",
    "keep_best_indexed",
    "key_products",
    "linear",
    "norm",
    "recur",
    "sample",
    "score",
    "selective_scan",
    "swiglu",
)
BUILDS = ("portable", "avx2", "avx512", "avx512vnni", "avx512bf16", "dotprod", "i8mm", "i8mmbf16")
"""The instruction sets that the kernels can be compiled for. Of those that one CPU runs, the last is the fastest."""
BEST = "best"
"""The fastest build goes by one name on every CPU, so that exported functions move between machines."""


def runnable_builds() -> tuple[str, ...]:
    """The installed builds that this CPU can run, from the slowest to the fastest. Raises OSError if there is none."""
    can_run = _load("probe").tomlm_can_run
    can_run.restype = ctypes.c_bool
    builds = tuple(build for build in BUILDS if _find(build) and can_run(build.encode()))
    if not builds:
        raise FileNotFoundError("they were built for another CPU")
    return builds


@functools.cache
def register(build: str) -> str:
    """Load a build, or the best for this CPU, and return the name of the one loaded."""
    chosen = runnable_builds()[-1] if build == BEST else build
    library = _load(chosen)
    library.tomlm_set_threads(thread_count())
    for handler in HANDLERS:
        capsule = jax.ffi.pycapsule(getattr(library, f"tomlm_{handler}"))
        jax.ffi.register_ffi_target(target(handler, build), capsule, platform="cpu")
    return chosen


def target(handler: str, build: str = BEST) -> str:
    """The name by which programs call a handler."""
    return f"tomlm_{handler}" if build == BEST else f"tomlm_{build}_{handler}"


def watch_experts(build: str, address: int, size: int, budget: int) -> None:
    """Have the kernels keep at most `budget` bytes of this read-only mapping of a file in memory."""
    _load(register(build)).tomlm_watch_experts(ctypes.c_void_p(address), ctypes.c_int64(size), ctypes.c_int64(budget))


def forget_experts(build: str, address: int) -> None:
    _load(register(build)).tomlm_forget_experts(ctypes.c_void_p(address))


@functools.cache
def _load(name: str) -> ctypes.CDLL:
    if path := _find(name):
        return ctypes.CDLL(str(path))
    raise FileNotFoundError(f"lib{name}.so was not built")


def _find(name: str) -> Path | None:
    # An editable install has two folders: the sources, and what was built.
    paths = (Path(folder, f"lib{name}.so") for folder in importlib.import_module("tomlm.core.kernels.cpu").__path__)
    return next(filter(Path.exists, paths), None)
