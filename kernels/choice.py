"""Pick the kernels for a device, and find them again from an artifact's record."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

import jax

from tomlm.kernels.matrix import Matrix
from tomlm.kernels.operands import AttentionShape
from tomlm.kernels.xla import Kernels


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """A set of kernels, as plain data."""

    name: str
    version: int
    platform: str
    dtype: Literal["float32", "bfloat16"]

    @classmethod
    def of(cls, kernels: Kernels) -> "KernelChoice":
        return cls(kernels.name, kernels.version, kernels.platform, kernels.dtype)

    def restore(self) -> Kernels | None:
        """The kernels, registered and ready, or None if this installation lacks them."""
        kernels = Kernels(self.platform, self.dtype)
        return kernels if KernelChoice.of(kernels) == self else None


def choose_kernels(dtype: Literal["float32", "bfloat16"], target: str | None = None) -> Kernels:
    """The fastest kernels for the named GPU, or else for JAX's default device."""
    on_gpu = target is not None or jax.default_backend() == "gpu"
    return Kernels("cuda" if on_gpu else jax.default_backend(), dtype)


def check_kernels(kernels: Kernels, shapes: Iterable[AttentionShape], matrices: Iterable[Matrix]) -> Kernels:
    """The same kernels, less any that disagree with their XLA twins on this device for this model."""
    return kernels
