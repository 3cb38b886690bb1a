"""Every implementation of every operation, the fastest first. The first that can serve a case gets it.

To add a kernel, subclass its operation's class from `base.py` in a file of your own, and add a line here. If it
takes over weights that another kernel used to tile, raise `choice.VERSION` too.
"""

import dataclasses
import pkgutil
from typing import Generic, TypeVar

from tomlm.core.kernels.backends import CPP, MOSAIC, TRITON, XLA, Backend
from tomlm.core.kernels.base import (
    AttentionKernel,
    BlockLinearKernel,
    ConvolutionKernel,
    Kernel,
    MatmulKernel,
    NormKernel,
    RecurrenceKernel,
    SamplingKernel,
    SelectiveScanKernel,
)
from tomlm.core.kernels.machine import Machine
from tomlm.core.kernels.sparse.kernel import SparseKernel

K = TypeVar("K", bound=Kernel)


@dataclasses.dataclass(frozen=True)
class Implementation(Generic[K]):
    backend: Backend
    path: str
    """The class is named and not imported, because its file needs packages that only its backend is sure to have."""

    def load(self, machine: Machine) -> K:
        kernel: K = pkgutil.resolve_name(f"tomlm.core.kernels.{self.path}")(machine)
        return kernel


ATTENTION: list[Implementation[AttentionKernel]] = [
    Implementation(CPP, "cpu.kernels:CpuAttention"),
    Implementation(MOSAIC, "cuda.mosaic.kernels:MosaicAttention"),
    Implementation(TRITON, "cuda.triton.kernels:TritonAttention"),
    Implementation(XLA, "xla.kernels:XlaAttention"),
]
PLAIN_LINEAR: list[Implementation[MatmulKernel]] = [
    Implementation(CPP, "cpu.kernels:CpuMatmul"),
    Implementation(XLA, "xla.kernels:XlaMatmul"),  # On a GPU this is cuBLAS, and no fallback.
]
QUANTIZED_LINEAR: list[Implementation[MatmulKernel]] = [
    Implementation(CPP, "cpu.kernels:CpuMatmul"),
    Implementation(MOSAIC, "cuda.mosaic.kernels:MosaicMatmul"),
    Implementation(TRITON, "cuda.triton.kernels:TritonMatmul"),
    Implementation(XLA, "xla.kernels:XlaMatmul"),
]
GROUPED_LINEAR: list[Implementation[MatmulKernel]] = [
    Implementation(CPP, "cpu.kernels:CpuMatmul"),
    Implementation(MOSAIC, "cuda.mosaic.kernels:MosaicMatmul"),
    Implementation(TRITON, "cuda.triton.kernels:TritonMatmul"),
    Implementation(XLA, "xla.kernels:XlaMatmul"),
]
BLOCK_LINEAR: list[Implementation[BlockLinearKernel]] = [
    Implementation(CPP, "cpu.block_linear:CpuBlockLinear"),
    Implementation(XLA, "xla.kernels:XlaBlockLinear"),
]
NORM: list[Implementation[NormKernel]] = [
    Implementation(CPP, "cpu.norm:CpuNorm"),
    Implementation(XLA, "xla.kernels:XlaNorm"),  # On a GPU this is one fusion, and no fallback.
]
CONVOLUTION: list[Implementation[ConvolutionKernel]] = [
    Implementation(CPP, "cpu.recurrence:CpuConvolution"),
    Implementation(XLA, "xla.kernels:XlaConvolution"),
]
RECURRENCE: list[Implementation[RecurrenceKernel]] = [
    Implementation(CPP, "cpu.recurrence:CpuRecurrence"),
    Implementation(XLA, "xla.kernels:XlaRecurrence"),
]
SELECTIVE_SCAN: list[Implementation[SelectiveScanKernel]] = [
    Implementation(CPP, "cpu.recurrence:CpuSelectiveScan"),
    Implementation(XLA, "xla.kernels:XlaSelectiveScan"),
]
SPARSE: list[Implementation[SparseKernel]] = [
    Implementation(CPP, "cpu.sparse:CpuSparse"),
    Implementation(XLA, "sparse.kernel:SparseKernel"),
]
SAMPLING: list[Implementation[SamplingKernel]] = [
    Implementation(CPP, "cpu.kernels:CpuSampling"),
    Implementation(XLA, "xla.kernels:XlaSampling"),
]


@dataclasses.dataclass(frozen=True)
class Refusal:
    backend: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Which backend serves one case of an operation, and why each faster one for this machine does not."""

    operation: str
    """A name such as "decode attention" or "int4 grouped matmul"."""
    backend: str
    refusals: tuple[Refusal, ...] = ()

    @property
    def kernel(self) -> str:
        """The name under which the kernel is checked, and disabled if it fails."""
        return f"{self.backend} {self.operation}"

    @property
    def is_fallback(self) -> bool:
        return bool(self.refusals)

    @property
    def reasons(self) -> str:
        return "; ".join(dict.fromkeys(refusal.reason for refusal in self.refusals))

    def __str__(self) -> str:
        return f"{self.backend}: {self.reasons}" if self.is_fallback else self.backend
