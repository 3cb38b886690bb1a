"""Pick the kernels for a device, check them on it, and find them again from an artifact's record."""

import dataclasses
import logging
import os
from collections.abc import Iterable
from typing import Literal

import jax

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.cpu import available_kernels
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.kernels.cuda.trials import AttentionTrial, MatrixTrial, Trial, failure
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape

logger = logging.getLogger(__name__)

Dtype = Literal["float32", "bfloat16"]
HOPPER, OLDEST_MOSAIC = (9, 0), (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """A set of kernels, as plain data."""

    name: str
    version: int
    platform: str
    dtype: Dtype
    disabled: tuple[str, ...] = ()
    """Kernels of the set that failed their check, and that XLA stands in for."""
    trials: tuple[Trial, ...] = dataclasses.field(default=(), compare=False)
    """What a GPU must pass before it runs functions that were exported with these kernels."""

    @classmethod
    def of(cls, kernels: Kernels) -> "KernelChoice":
        checks = (getattr(kernels, field, ()) for field in ("disabled", "trials"))
        return cls(kernels.name, kernels.version, kernels.platform, kernels.dtype, *checks)

    def restore(self) -> Kernels | None:
        """The kernels, registered and ready, or None if this installation or device can't use them."""
        if self.name == Kernels.name:
            kernels = Kernels(self.platform, self.dtype)
        elif self.platform == "cuda":
            kernels = _gpu_kernels(self.dtype, _capability() or HOPPER)
            kernels = _checked(kernels, self.trials, self.disabled)
        else:
            kernels = _cpu_kernels(self.dtype)
        return kernels if KernelChoice.of(kernels) == self else None


def choose_kernels(dtype: Dtype, target: str | None = None) -> Kernels:
    """The fastest kernels for the named GPU, or else for JAX's default device."""
    capability = _capability() if target is None else TARGETS[target].capability
    if capability is not None:
        kernels = _gpu_kernels(dtype, capability)
    elif jax.default_backend() == "cpu":
        kernels = _cpu_kernels(dtype)
    else:
        kernels = _Fallback(jax.default_backend(), dtype, f"there are no kernels for {jax.default_backend()}")
    if isinstance(kernels, _Fallback):
        logger.info("Using the plain XLA kernels: %s.", kernels.reason)
    return kernels


def check_kernels(kernels: Kernels, shapes: Iterable[AttentionShape], matrices: Iterable[Matrix]) -> Kernels:
    """The same kernels, less any that disagree with their XLA twins on this device for this model's local shapes."""
    if kernels.platform != "cuda" or kernels.name == Kernels.name:
        return kernels
    verdicts: dict[Trial, str] = {
        AttentionTrial.of(shape, decoding): kernels.explain_attention(shape, decoding)
        for shape in shapes
        for decoding in (True, False)
    }
    verdicts |= {MatrixTrial.of(matrix): kernels.explain_linear(matrix) for matrix in matrices}
    for kernel, verdict in sorted({(trial.kernel, verdict) for trial, verdict in verdicts.items()}):
        if ":" in verdict:
            logger.info("Some %s falls back to %s.", kernel, verdict)
    return _checked(kernels, tuple(trial for trial, verdict in verdicts.items() if verdict == kernels.name), ())


@dataclasses.dataclass(frozen=True)
class _Fallback(Kernels):
    """Plain XLA, and why."""

    reason: str

    def explain_linear(self, matrix: Matrix) -> str:
        return f"xla: {self.reason}"

    def explain_attention(self, shape: AttentionShape, decoding: bool) -> str:
        return f"xla: {self.reason}"


def _forced() -> str | None:
    wanted = os.environ.get("TOMLM_KERNELS", "")
    if wanted not in ("", "xla"):
        logger.warning("TOMLM_KERNELS=%s is ignored: set it to xla, or unset it.", wanted)
    return "TOMLM_KERNELS=xla is set" if wanted == "xla" else None


def _cpu_kernels(dtype: Dtype) -> Kernels:
    if reason := _forced():
        return _Fallback("cpu", dtype, reason)
    return available_kernels(dtype) or _Fallback("cpu", dtype, "the C++ kernels were not built")


def _gpu_kernels(dtype: Dtype, capability: tuple[int, ...]) -> Kernels:
    if reason := _forced():
        return _Fallback("cuda", dtype, reason)
    if capability != HOPPER:
        return _Fallback("cuda", dtype, "the GPU kernels need a Hopper card")
    if dtype != "bfloat16":
        return _Fallback("cuda", dtype, "the GPU kernels work in bfloat16")
    if jax.__version_info__ < OLDEST_MOSAIC:
        return _Fallback("cuda", dtype, f"the GPU kernels need jax 0.11.2 on Python 3.12, not jax {jax.__version__}")
    from tomlm.core.kernels.cuda.hopper import HopperKernels

    return HopperKernels("cuda", dtype)


def _capability() -> tuple[int, ...] | None:
    """Of the default device, if that is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    if "cuda" not in device.client.platform_version.lower():
        return None
    return tuple(int(part) for part in device.compute_capability.split("."))


def _checked(kernels: Kernels, trials: tuple[Trial, ...], disabled: tuple[str, ...]) -> Kernels:
    if isinstance(kernels, _Fallback):
        return kernels
    from tomlm.core.kernels.cuda.hopper import HopperKernels

    assert isinstance(kernels, HopperKernels)
    for trial in trials if _capability() == HOPPER else ():
        if trial.kernel not in disabled and (problem := failure(trial, kernels)):
            logger.warning(
                "THE %s KERNEL FAILED ITS CHECK ON THIS GPU, so the slower XLA version takes its place. "
                "Please report this: %s, with %s.",
                trial.kernel.upper(),
                problem,
                trial,
            )
            disabled = (*disabled, trial.kernel)
    return dataclasses.replace(kernels, trials=trials, disabled=disabled)
