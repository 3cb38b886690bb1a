"""Run trials on the local GPU."""

from collections.abc import Iterable

from tomlm.core.kernels.cuda.trials import Trial, failure
from tomlm.core.kernels.interface import Kernels


def failures(kernels: Kernels, trials: Iterable[Trial]) -> dict[Trial, str]:
    """What went wrong in each trial that failed."""
    return {trial: problem for trial in trials if (problem := failure(trial, kernels))}
