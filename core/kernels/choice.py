"""Choose the kernels for a device, check them on it, and find them again from a manifest's record."""

import dataclasses
import logging
import os
from collections.abc import Iterable

import jax

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.backends import FAST_BACKENDS, XLA
from tomlm.core.kernels.checks import first_use
from tomlm.core.kernels.checks.trials import AttentionTrial, MatrixTrial, Trial
from tomlm.core.kernels.cuda import targets
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.machine import Card, Dtype
from tomlm.core.kernels.operands import AttentionShape
from tomlm.core.kernels.registry import Verdict

logger = logging.getLogger(__name__)

VERSION = 1
"""This rises when a change to a kernel or to its tiling makes exported functions unusable."""


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """The kernels that a model was compiled with, as a manifest stores them."""

    name: str
    version: int
    platform: str
    dtype: Dtype
    disabled: tuple[str, ...] = ()
    """The kernels that failed their check, and that the next in the registry stands in for."""
    trials: tuple[Trial, ...] = dataclasses.field(default=(), compare=False)
    """What a GPU must pass before it runs functions that were exported with these kernels."""
    card: Card | None = None

    @classmethod
    def of(cls, kernels: Kernels) -> "KernelChoice":
        trials = kernels.trials if isinstance(kernels, _CheckedKernels) else ()
        return cls(kernels.name, VERSION, kernels.platform, kernels.dtype, kernels.disabled, trials, kernels.card)

    def restore(self) -> Kernels | None:
        """The same kernels, ready to trace with, or None if this installation lacks them. No device is needed."""
        only = None if "+" in self.name else self.name  # A name such as "mosaic+triton" lists several backends.
        kernels = Kernels(self.platform, self.dtype, self.card, only=only, disabled=self.disabled)
        return kernels if KernelChoice.of(kernels) == self else None

    def obstacle(self) -> str | None:
        """Why functions that were exported with these kernels must not run in this process, or None if they may."""
        platform, card = _local_platform(), targets.local_card()
        if self.platform != platform:
            return f"it was compiled for {self.platform} and this is {platform}"
        if self.card and card and self.card.device_kind != card.device_kind:
            return f"it was compiled for the {self.card.device_kind} and this is the {card.device_kind}"
        kernels = self.restore()
        if kernels is None:
            return f"it was compiled for version {self.version} of the {self.name} kernels, which can't run here"
        if kernels.backends and _only() not in (None, self.name):
            return f"it was compiled with the {self.name} kernels, and TOMLM_KERNELS={_only()} is set"
        if failed := _failed_kernels(kernels, self.trials):
            return f"the {failed[0]} kernel failed its check on this card"
        return None


@dataclasses.dataclass(frozen=True)
class _CheckedKernels(Kernels):
    """Kernels with the trials of the model that they were checked for, on their way into its manifest."""

    trials: tuple[Trial, ...] = ()


def choose_kernels(dtype: Dtype, target: str | None = None) -> Kernels:
    """The fastest kernels for the named GPU, or else for JAX's default device."""
    card = targets.local_card() if target is None else TARGETS[target].card
    kernels = Kernels("cuda" if card else _local_platform(), dtype, card, only=_only())
    if not any(backend.is_meant_for(kernels) for backend in FAST_BACKENDS):
        logger.info("Using the plain XLA kernels: there are no others for %s.", kernels.platform)
    return kernels


def check_kernels(kernels: Kernels, shapes: Iterable[AttentionShape], matrices: Iterable[Matrix]) -> Kernels:
    """Disable each GPU kernel that fails at a model's shapes on one device, and log what falls back.

    A kernel for a card that is not here is checked later, when an artifact's functions first meet that card.
    """
    phases = [(shape, decoding) for shape in shapes for decoding in (True, False)]
    matrices = [band.without_order() for matrix in matrices for band in matrix.bands]
    if kernels.card is not None:
        trials: list[Trial] = [AttentionTrial.of(shape, decoding) for shape, decoding in phases]
        trials += [MatrixTrial.of(matrix) for matrix in matrices]
        # The kernel that takes a failed one's place must be checked in its turn.
        while failed := _failed_kernels(kernels, trials):
            kernels = dataclasses.replace(kernels, disabled=(*kernels.disabled, *failed))
        kernels = _CheckedKernels(**vars(kernels), trials=_needed(kernels, trials))

    verdicts = [kernels.attention_verdict(shape, decoding) for shape, decoding in phases]
    verdicts += [kernels.linear_verdict(matrix) for matrix in matrices]
    _log_fallbacks(kernels, verdicts)
    return kernels


def _needed(kernels: Kernels, trials: Iterable[Trial]) -> tuple[Trial, ...]:
    """The distinct trials that reach a kernel other than the twin."""
    return tuple(trial for trial in dict.fromkeys(trials) if trial.verdict(kernels).backend != XLA.name)


def _failed_kernels(kernels: Kernels, trials: Iterable[Trial]) -> list[str]:
    """The kernels that fail a trial on the local GPU. None does if they are meant for another device."""
    if not targets.is_local(kernels.card):
        return []
    failures = first_use.failures(kernels, _needed(kernels, trials))
    for trial, problem in failures.items():
        logger.warning(
            "THE %s KERNEL FAILED ITS CHECK ON THIS GPU, so a slower one takes its place. "
            "Please report this: %s, with %s. To try it again, delete %s.",
            trial.verdict(kernels).kernel.upper(),
            problem,
            trial,
            first_use.record_of(kernels, trial),
        )
    return list(dict.fromkeys(trial.verdict(kernels).kernel for trial in failures))


def _log_fallbacks(kernels: Kernels, verdicts: list[Verdict]) -> None:
    fallbacks = [verdict for verdict in dict.fromkeys(verdicts) if verdict.is_fallback]
    if kernels.only == XLA.name and _only() != XLA.name:  # A tool asked for the plain kernels, so nothing fell back.
        return
    if fallbacks and not kernels.backends:
        logger.info("Using the plain XLA kernels: %s.", fallbacks[0].reasons)
        return
    for verdict in fallbacks:
        logger.info("Some %s falls back to %s: %s.", verdict.operation, verdict.backend, verdict.reasons)


def _local_platform() -> str:
    return "cuda" if targets.local_card() else jax.default_backend()


def _only() -> str | None:
    """The one backend that the user allows, if they have named one."""
    wanted = os.environ.get("TOMLM_KERNELS", "")
    names = [backend.name for backend in (*FAST_BACKENDS, XLA)]
    if wanted and wanted not in names:
        logger.warning("TOMLM_KERNELS=%s is ignored: set it to one of %s, or unset it.", wanted, ", ".join(names))
    return wanted if wanted in names else None
