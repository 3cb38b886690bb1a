"""Find the compiled libraries, and register their handlers with XLA."""

import ctypes
import functools
import importlib
from pathlib import Path

import jax

from tomlm.kernels.cpu.cores import thread_count

HANDLERS = ("attend", "embed", "linear", "sample", "score")


@functools.cache
def register(portable: bool) -> str:
    """Load the portable build or the best for this CPU, and return its name. Raises OSError if it is absent."""
    build = "avx2" if not portable and _load("portable").tomlm_cpu_has_avx2() else "portable"
    library = _load(build)
    library.tomlm_set_threads(thread_count())
    for handler in HANDLERS:
        capsule = jax.ffi.pycapsule(getattr(library, f"tomlm_{handler}"))
        jax.ffi.register_ffi_target(target(handler, portable), capsule, platform="cpu")
    return build


def target(handler: str, portable: bool) -> str:
    """The best build goes by one name on every CPU, so that exported functions move between machines."""
    return f"tomlm_portable_{handler}" if portable else f"tomlm_{handler}"


def _load(build: str) -> ctypes.CDLL:
    # An editable install has two folders: the sources, and what was built.
    for folder in importlib.import_module("tomlm.kernels.cpu").__path__:
        if (path := Path(folder, f"lib{build}.so")).exists():
            return ctypes.CDLL(str(path))
    raise FileNotFoundError(f"lib{build}.so was not built")
