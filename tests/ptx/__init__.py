"""An emulator that executes the real PTX of the GPU kernels on a CPU, for sm_80 to sm_120.

    with emulated(TARGETS["rtx4090"].card) as gpu:
        result = np.asarray(jax.jit(function_that_launches_kernels)(...))
    assert gpu.launches["paged_attention"] == 1

The threads of many blocks run in lockstep, as the lanes of NumPy arrays. The emulator raises `Fault` for:

- an access that is out of bounds or misaligned, or a store to an input;
- an instruction that it does not know, or a launch that the card would refuse;
- a wait that can never end, or a tensor copy that is still in flight when its block ends;
- a read of shared memory that races with another warp's write;
- a missing proxy fence or `wgmma.fence`, or touching what a product in flight still uses.

Outputs, shared memory and registers start with every bit set, which is NaN in every float type. An asynchronous copy
poisons its target in the same way when it is issued, and lands only when it is waited for. So a value that is read too
early, or was never written, reaches the result as NaN.

It does not model time, ptxas, CUDA graphs, clusters, warp specialisation, races in global memory or between two writes,
the waits of tensor memory's loads and stores, the error of instructions such as `ex2.approx`, or the order and the
precision in which tensor cores add.

To follow a launch: `triton_calls` and `mosaic_calls` turn a kernel's call into a `Launch`, which `device` is called
back to run. `parser` and `program` decode its PTX with `instructions/`, and `control` runs the result on `threads`.
"""

from tests.ptx.fault import Fault
from tests.ptx.harness import emulated

__all__ = ["Fault", "emulated"]
