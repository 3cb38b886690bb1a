"""What tomlm keeps between runs. Losing any of it costs only time."""

import contextlib
import hashlib
import logging
import os
import platform
import time
import warnings
from pathlib import Path

import jax
import jaxlib.version
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache

from tomlm.core.files import cache_folder

logger = logging.getLogger(__name__)

SLOW_COMPILE_SECONDS = 0.05
_CLOCK_SLACK_SECONDS = 60


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent compilation cache, unless the program has set it up for itself."""
    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return
    if folder := programs_folder():
        remove_torn_programs(folder)
        # A full disk costs only time, and the next start says so.
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", SLOW_COMPILE_SECONDS)
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache.


def remove_torn_programs(folder: Path) -> None:
    """JAX writes an entry in place and never replaces it, so one that was cut short would be a miss for ever."""
    mark, now = folder / "checked", time.time()
    with contextlib.suppress(OSError):
        checked = mark.stat().st_mtime if mark.exists() else 0
        for entry in folder.glob("*-cache"):
            if entry.stat().st_ctime >= checked and _is_torn(entry.read_bytes()):
                entry.unlink()
                logger.info("Removed a compiled program that was only half written, as on a full disk: %s", entry)
        mark.touch()
        os.utime(mark, (now, now - _CLOCK_SLACK_SECONDS))


def _is_torn(entry: bytes) -> bool:
    try:
        return not decompress_executable(entry)
    except Exception:  # Each compressor that JAX may choose has an error of its own.
        return True


def programs_folder() -> Path | None:
    return _own_folder(Path("programs", machine_name()))


def models_folder() -> Path | None:
    """Where models leave what makes their next start quick, or None if they may not."""
    is_wanted = os.environ.get("TOMLM_WARM_START") != "0" and jax.config.values["jax_enable_compilation_cache"]
    return _own_folder(Path("warm-starts")) if is_wanted else None


def machine_name() -> str:
    """Machine code must never meet another processor, and home folders are often shared between unlike machines."""
    hardware = hashlib.sha256(f"{_processor()} {jax.local_devices()[0].device_kind}".encode()).hexdigest()[:16]
    return f"jaxlib-{jaxlib.version.__version__}-{hardware}"


def _own_folder(name: Path) -> Path | None:
    folder = cache_folder() / name
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    logger.warning("Cannot write to %s, so each start compiles again. Set TOMLM_CACHE to another folder.", folder)
    return None


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    traits = [line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))]
    return " ".join([platform.system(), platform.machine(), *(traits or [platform.processor()])])
