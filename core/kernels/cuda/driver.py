"""Questions for NVIDIA's driver that must be answered before JAX starts. This module does not import JAX."""

import ctypes
import importlib.util
import logging
import os

logger = logging.getLogger(__name__)

SPARE_SHARE, LEAST_SPARE_BYTES = 0.08, 3 * 2**29
"""What JAX is not given: room for the driver, cuBLAS, NCCL, the check on first use, and a screen."""
CUDA_ERROR_NO_DEVICE = 100


def usable_bytes(memory_bytes: int) -> int:
    """How much of a card of this size a command lets JAX take."""
    spare = max(int(memory_bytes * SPARE_SHARE), LEAST_SPARE_BYTES)
    return max(memory_bytes - spare, memory_bytes // 2)


def has_cuda_build() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def configure_jax() -> None:
    """Set JAX up for a process that has the card to itself. Variables that the user has set are left alone."""
    if not has_cuda_build() or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    memory_bytes = _memory_bytes()
    if memory_bytes is None:
        # JAX would print a traceback and drop its CUDA compiler, which `--target` needs even with no card.
        os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or "cpu"
    elif "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to start if both names are set.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{usable_bytes(memory_bytes) / memory_bytes:.3f}")


def version() -> int | None:
    """The newest CUDA that the driver supports, such as 13000 for 13.0, or None if there is no driver."""
    library, number = _library(), ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(number)):
        return None
    return number.value


def _memory_bytes() -> int | None:
    """The size of the first visible card, or None if there is none. Asking takes none of its memory."""
    library = _library()
    if library is None:
        return None
    device, size = ctypes.c_int(), ctypes.c_size_t()
    error = (
        library.cuInit(0)
        or library.cuDeviceGet(ctypes.byref(device), 0)
        or library.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    )
    if error not in (0, CUDA_ERROR_NO_DEVICE):
        logger.warning("NVIDIA's driver answers with CUDA error %d, so no GPU can be used. Try nvidia-smi.", error)
    return None if error else size.value


def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
