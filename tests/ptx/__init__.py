"""An emulator that executes the real PTX of the GPU kernels on a CPU.

    with emulated(TARGETS["rtx4090"]) as gpu:
        result = np.asarray(jax.jit(function_that_launches_kernels)(...))
    assert gpu.launches == {"paged_attention": 1}

The threads of many blocks run in lockstep, as the lanes of NumPy arrays. The emulator raises `Fault` for:

- an access that is out of bounds or misaligned, or a store to an input;
- an instruction that it does not know, or a launch that the card would refuse;
- a wait that can never end, or a copy that is still in flight when its block ends;
- a race between warps in shared memory;
- a missing proxy fence or `wgmma.fence`, or touching what a `wgmma` in flight still uses.

Outputs, shared memory and registers start with every bit set, which is NaN in every float type. An asynchronous copy
poisons its target in the same way when it is issued, and lands only when it is waited for. So a value that is read too
early, or was never written, reaches the result as NaN.

It does not model time, ptxas, CUDA graphs, clusters, warp specialisation, Blackwell's tensor memory, races in global
memory, the error of approximate instructions such as `ex2.approx`, or the order in which tensor cores add.
"""

from tests.ptx.fault import Fault
from tests.ptx.harness import emulated

__all__ = ["Fault", "emulated"]
