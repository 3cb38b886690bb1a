"""The emulated card, to which compiled JAX programs call back."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import numpy as np
from jax.interpreters import mlir

from tests.ptx import program
from tests.ptx.fault import Fault
from tests.ptx.launch import Launch
from tests.ptx.memory import GlobalMemory, poisoned

Prepare = Callable[[list[int], list[int]], Launch]
"""Makes a launch from the addresses of its operands and of its results."""


class Device:
    current: ClassVar["Device | None"] = None

    def __init__(self, card, mutate: Callable[[str], str]):
        self.card, self._mutate = card, mutate
        self.launches: collections.Counter[str] = collections.Counter()
        """How many times each kernel has run, by its name."""
        self._errors: list[Exception] = []
        self._worker = concurrent.futures.ThreadPoolExecutor(max_workers=1)

    def __enter__(self) -> "Device":
        # XLA's threads flush subnormal floats to zero, and so would any thread that they started.
        self._worker.submit(lambda: None).result()
        Device.current = self
        return self

    def __exit__(self, *_) -> None:
        Device.current = None
        self._worker.shutdown()
        if self._errors:  # JAX has wrapped it in an error of its own.
            raise self._errors[0] from None

    def run(self, launch: Launch, memory: GlobalMemory) -> None:
        try:
            self._worker.submit(self._run, launch, memory).result()
        except Exception as error:
            self._errors.append(error)
            raise

    def _run(self, launch: Launch, memory: GlobalMemory) -> None:
        launch = dataclasses.replace(launch, ptx=self._mutate(launch.ptx))
        kernel = program.load(launch.ptx).kernel
        name = kernel.name.removesuffix("_mosaic_gpu_kernel")
        if kernel.target.rstrip("af") != self.card.sm:
            raise Fault(f"{name} was compiled for {kernel.target}, and the card is {self.card.sm}")
        if launch.shared_bytes > self.card.shared_bytes_per_block:
            limit = self.card.shared_bytes_per_block
            raise Fault(f"{name} wants {launch.shared_bytes} bytes of shared memory, and the card has {limit}")
        launch.run(memory)
        self.launches[name] += 1


def lower_to_callback(context, operands, prepare: Prepare, aliases: dict[int, int]):
    """Lower a kernel to a call of the current device. `aliases` maps operands to the results that they become."""
    result_types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in context.avals_out]

    def callback(*arrays):
        if Device.current is None:
            raise RuntimeError("a GPU kernel runs on the CPU only inside `with emulated(card)`")
        memory, results = GlobalMemory(), [poisoned(each.shape, each.dtype) for each in result_types]
        inputs = [memory.add(np.ascontiguousarray(array), writable=False) for array in arrays]
        outputs = [memory.add(result, writable=True) for result in results]
        for operand, result in aliases.items():
            results[result][...], inputs[operand] = arrays[operand], outputs[result]
        Device.current.run(prepare(inputs, outputs), memory)
        return results

    return mlir.lower_fun(lambda *arrays: jax.pure_callback(callback, result_types, *arrays))(context, *operands)
