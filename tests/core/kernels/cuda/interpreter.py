"""Run Mosaic GPU kernels on the CPU, with race detection."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp


@contextlib.contextmanager
def interpreting(blocks_to_fill=1):
    """Yields a list of the races found. A small `blocks_to_fill` gives each block many steps, and few blocks to run."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from tomlm.core.kernels.cuda.mosaic import attention, matmul
    from tomlm.core.kernels.cuda.mosaic import common as mosaic

    def multiply_add(total, left, right):
        # The interpreter's wgmma takes no registers and checks no races. Plain reads are checked.
        left, right = left if isinstance(left, jax.Array) else left[...], right[...]
        assert left.dtype == right.dtype == jnp.bfloat16
        return total + left.astype(jnp.float32) @ right.astype(jnp.float32)

    races, clear = [], gpu_callbacks._clear_shared_memory

    def note_races():
        if gpu_callbacks.get_races().races_found:
            races.append(gpu_callbacks.get_races())
        clear()

    def forget_traces():
        for kernel in (attention.read, matmul.linear, matmul.grouped_linear):
            kernel.clear_cache()

    forget_traces()
    plgpu.set_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))  # For the engine's thread too.
    try:
        with (
            mock.patch.multiple(mosaic, multiply_add=multiply_add, BLOCKS_TO_FILL=blocks_to_fill),
            mock.patch.object(gpu_callbacks, "_clear_shared_memory", note_races),
        ):
            yield races
    finally:
        plgpu.set_gpu_interpret_mode(None)
        gpu_callbacks.reset_gpu_interpret_mode_state()
        forget_traces()
