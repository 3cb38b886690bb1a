"""Kernels for a CPU: calls into the C++ library in src/."""

from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.machine import Dtype


class CpuKernels(Kernels):
    """Goes once cpu/sampler.py and its test call `Kernels.sampler`."""

    @property
    def build(self) -> str:
        return self.cpu_build


def available_kernels(dtype: Dtype, build: str = "best") -> CpuKernels | None:
    kernels = CpuKernels("cpu", dtype, cpu_build=build, only=None)
    return kernels if kernels.backends else None
