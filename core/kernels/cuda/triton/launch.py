"""The one way in which a Triton kernel is launched."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import jax_triton
import triton
from jaxtyping import Array

from tomlm.core.kernels.machine import Card

# Line numbers would put this machine's paths into exported programs. Triton reads the switch from the environment.
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")

PTX_VERSION = 88
"""That of CUDA 12.9. Triton would ask its own assembler, which may be newer than the one that JAX gives the PTX to."""


def launch(
    kernel: triton.JITFunction,
    card: Card,
    grid: tuple[int, ...],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    warps: int,
    stages: int,
    registers: int | None = None,
    **arguments: Any,
) -> tuple[Array, ...]:
    """Runs `kernel` over `grid`, compiled for `card`, which need not be present, and returns its outputs.

    `arguments` go to the kernel's parameters by name: arrays become pointers, and `None` leaves a pointer out. The
    parameters that remain point to `outputs`, in order, which hold garbage until the kernel writes them. `stages` is
    the depth to which loops' loads are pipelined. `registers` is the most that a thread may use; by default ptxas
    chooses that, and may spill a few values so that more blocks fit on a core.

    Nothing is autotuned, because timing a kernel fails while a CUDA graph is being captured.
    """
    major, minor = card.capability
    results = jax_triton.triton_call(
        kernel=kernel,
        name=kernel.__name__,
        grid=grid,
        out_type=tuple(outputs),
        num_warps=warps,
        num_stages=stages,
        compute_capability=10 * major + minor,
        backend_options={"ptx_version": PTX_VERSION, "enable_fp_fusion": True, "maxnreg": registers},
        **arguments,
    )
    return tuple(results)
