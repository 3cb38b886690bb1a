"""Questions for NVIDIA's driver that must be answered before JAX starts. This module does not import JAX."""

import ctypes
import importlib.util
import logging
import os

logger = logging.getLogger(__name__)

CUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
SPARE_SHARE, LEAST_SPARE_BYTES = 0.08, 3 * 2**29
"""What JAX is not given: room for the driver, cuBLAS, NCCL, the check on first use, and a screen."""
LEAST_LEFT_FREE_BYTES = 2**30
"""What our own process needs outside JAX's share, however much a screen or other programs hold."""
FREE_BYTES_STEP = 2**28
"""Free memory is rounded down to this, so that most starts choose the same pool and find its programs compiled."""
CUDA_ERROR_NO_DEVICE = 100


def usable_bytes(memory_bytes: int, free_bytes: int | None = None) -> int:
    """How much of a card of this size a command lets JAX take. `free_bytes` is what other programs leave of it."""
    spare = max(int(memory_bytes * SPARE_SHARE), LEAST_SPARE_BYTES)
    usable = max(memory_bytes - spare, memory_bytes // 2)
    if free_bytes is None:
        return usable
    free_bytes -= free_bytes % FREE_BYTES_STEP
    return min(usable, max(free_bytes - LEAST_LEFT_FREE_BYTES, free_bytes // 2, FREE_BYTES_STEP))


def has_cuda_build() -> bool:
    return bool(_cuda_builds())


def configure_jax() -> None:
    """Set JAX up for a process that has the card to itself. Variables that the user has set are left alone."""
    if not has_cuda_build() or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    memory_bytes = _memory_bytes()
    if memory_bytes is None:
        # JAX would print a traceback and drop its CUDA compiler, which `--target` needs even with no card.
        os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or "cpu"
        return
    _warn_if_driver_is_old()
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to start if both names are set.
        # JAX takes this share of the whole card, and reports it as its limit even where that much is not free.
        share = usable_bytes(memory_bytes, _free_bytes()) / memory_bytes
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{share:.3f}")


def version() -> int | None:
    """The newest CUDA that the driver supports, such as 13000 for 13.0, or None if there is no driver."""
    library, number = _library(CUDA), ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(number)):
        return None
    return number.value


def _cuda_builds() -> list[int]:
    """The major versions of CUDA for which JAX's plugin is installed."""
    return [major for major in (12, 13) if importlib.util.find_spec(f"jax_cuda{major}_plugin")]


def _warn_if_driver_is_old() -> None:
    supported, needed = version(), min(_cuda_builds())
    if supported is not None and supported // 1000 < needed:
        logger.warning(
            "NVIDIA's driver supports CUDA %d.%d, and this build of JAX needs CUDA %d. Update the driver.",
            supported // 1000,
            supported % 1000 // 10,
            needed,
        )


def _memory_bytes() -> int | None:
    """The size of the first visible card, or None if there is none. Asking takes none of its memory."""
    library = _library(CUDA)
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


class _NvmlMemory(ctypes.Structure):
    _fields_ = (("total", ctypes.c_ulonglong), ("free", ctypes.c_ulonglong), ("used", ctypes.c_ulonglong))


def _free_bytes() -> int | None:
    """The free memory of the first visible card, or None if NVML can't say. CUDA would need a context to answer."""
    cuda, nvml = _library(CUDA), _library(NVML)
    if cuda is None or nvml is None or nvml.nvmlInit_v2():
        return None
    device, address = ctypes.c_int(), ctypes.create_string_buffer(32)
    handle, memory = ctypes.c_void_p(), _NvmlMemory()
    # NVML numbers the cards in its own way, and ignores CUDA_VISIBLE_DEVICES. The two agree on a card's address.
    error = (
        cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDeviceGetPCIBusId(address, len(address), device)
        or nvml.nvmlDeviceGetHandleByPciBusId_v2(address, ctypes.byref(handle))
        or nvml.nvmlDeviceGetMemoryInfo(handle, ctypes.byref(memory))
    )
    nvml.nvmlShutdown()
    return None if error else int(memory.free)


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
