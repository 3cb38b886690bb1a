"""Puts the emulator behind JAX: on the CPU, a GPU kernel is compiled for its card and then emulated."""

import contextlib
from collections.abc import Callable, Iterator

from tests.ptx.device import Device


@contextlib.contextmanager
def emulated(card, mutate: Callable[[str], str] = str) -> Iterator[Device]:
    """Run the GPU kernels that any thread launches meanwhile as `card` would, and raise the first fault among them.

    `mutate` changes each kernel's PTX before it runs, so that a test can plant a fault.
    """
    from tests.ptx import mosaic_calls, triton_calls  # Only these need the CUDA build of JAX.

    mosaic_calls.register()
    triton_calls.register()
    with Device(card, mutate) as device:
        yield device
