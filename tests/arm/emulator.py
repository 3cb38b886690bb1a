"""Stand-ins that send each call of a C++ kernel to an Arm build under QEMU. driver.cc is the other end."""

import struct
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
import pytest

from tomlm.core.kernels.cpu import library

# The oldest CPU for each build, so that a stray instruction of a newer one stops the test.
CPUS = {"portable": "cortex-a72", "dotprod": "neoverse-n1", "i8mm": "max,sve=off", "i8mmbf16": "max,sve=off"}
# XLA_FFI_DataType
DTYPES = {"bool": 1, "int8": 2, "int32": 4, "int64": 5, "uint8": 6, "uint16": 7, "uint32": 8, "float16": 10}
DTYPES |= {"float32": 11, "bfloat16": 16}
THREADS = 2


def integer(value):
    return struct.pack("q", value)


def sized(data):
    return integer(len(data)) + data


def encoded(array):
    array = np.asarray(array)
    return integer(DTYPES[array.dtype.name]) + sized(np.array(array.shape, np.int64).tobytes()) + sized(array.tobytes())


def listed(items):
    return integer(len(items)) + b"".join(items)


def garbage(like):
    """What a result holds before the kernel writes it: NaN, if it is of floats."""
    return np.full(like.size * like.dtype.itemsize, 255, np.uint8).view(like.dtype).reshape(like.shape)


class EmulatedBuild:
    def __init__(self, folder, build, stack):
        command = ["qemu-aarch64", "-cpu", CPUS[build], folder / "driver", folder / f"lib{build}.so", str(THREADS)]
        self.process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self.lock = threading.Lock()

    def call(self, handler, results, aliases, attributes, *arguments):
        like, tree = jax.tree.flatten(results)
        sources = {result: argument for argument, result in aliases.items()}
        rooms = [integer(sources[i]) if i in sources else integer(-1) + encoded(garbage(x)) for i, x in enumerate(like)]
        message = sized(f"tomlm_{handler}".encode()) + listed([encoded(x) for x in arguments]) + listed(rooms)
        message += listed([sized(name.encode()) + encoded(value) for name, value in sorted(attributes.items())])
        with self.lock:
            self.process.stdin.write(message)
            self.process.stdin.flush()
            return tree.unflatten(self._receive(x) for x in like)

    def _receive(self, like):
        data = self.process.stdout.read(size := like.size * like.dtype.itemsize)
        assert len(data) == size, f"the emulated kernel ended with status {self.process.wait()}"
        return np.frombuffer(data, like.dtype).reshape(like.shape)


def emulate(folder: Path, stack: ExitStack):
    """Until the stack closes, the builds in the folder are the only ones that tomlm knows."""
    builds = {build: EmulatedBuild(folder, build, stack) for build in CPUS if (folder / f"lib{build}.so").exists()}
    assert builds, f"{folder} holds no build for Arm"

    def register(build):
        return list(builds)[-1] if build == library.BEST else build

    def ffi_call(target, results, *, input_output_aliases=None, vmap_method=None):
        handler, build = target

        def call(*arguments, **attributes):
            def run(*values):
                # Under vmap the results have more axes than were declared.
                pairs = zip(values, arguments, strict=True)
                added = np.broadcast_shapes(*(x.shape[: x.ndim - np.ndim(own)] for x, own in pairs))
                shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(added + x.shape, x.dtype), results)
                return builds[register(build)].call(handler, shapes, input_output_aliases or {}, attributes, *values)

            return jax.pure_callback(run, results, *arguments, vmap_method=vmap_method)

        return call

    patch = stack.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(library, "runnable_builds", lambda: tuple(builds))
    patch.setattr(library, "register", register)
    patch.setattr(library, "target", lambda handler, build=library.BEST: (handler, build))
    patch.setattr(jax.ffi, "ffi_call", ffi_call)
