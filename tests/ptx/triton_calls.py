"""Triton kernels on the CPU.

jax-triton's own lowering runs, and the launch is read from the very message that it would hand to the GPU's runtime.
"""

import collections
import dataclasses
import functools
import json
import zlib
from unittest import mock

import jax
import triton
from jax.interpreters import mlir
from jax_triton import triton_lib

from tests.ptx.device import lower_to_callback
from tests.ptx.disk_cache import cached
from tests.ptx.launch import Launch
from tests.ptx.threads import WARP

# The numbers of the fields in jaxlib's triton.proto.
CALL = 1
CALL_KERNEL, CALL_GRID, CALL_PARAMETERS = 1, (2, 3, 4), 5
KERNEL_WARPS, KERNEL_SHARED_BYTES, KERNEL_PTX = 2, 3, 4
PARAMETER_ARRAY = 1
ARRAY_BYTES_TO_ZERO = 1

SCRATCH_POINTERS = [0, 0]
"""Triton adds two parameters to every kernel, which only tensor descriptors and its profiler use."""

_compile = triton_lib.compile_ttir_inplace


@functools.cache
def register() -> None:
    mlir.register_lowering(triton_lib.triton_kernel_call_p, _lower, platform="cpu")


def _lower(context, *operands, **parameters):
    def instead_of_custom_call(target, *, operand_output_aliases, **_):
        def rule(context, *operands, opaque, **_):
            (call,) = _fields(zlib.decompress(opaque))[CALL]
            prepare = functools.partial(_launch, _fields(call), set(operand_output_aliases.values()))
            return lower_to_callback(context, operands, prepare, dict(operand_output_aliases))

        return rule

    with (
        mock.patch.object(jax.ffi, "ffi_lowering", instead_of_custom_call),
        mock.patch.object(triton_lib, "compile_ttir_inplace", _compile_once),
    ):
        return triton_lib.triton_kernel_call_lowering(triton_lib.make_cuda_target, context, *operands, **parameters)


def _compile_once(module, backend, options, target):
    def compile_to_json() -> str:
        result = _compile(module, backend, options, target)
        return json.dumps(dataclasses.asdict(result) | {"ttgir": "", "llir": ""})

    key = f"{triton.__version__} {target} {options} {module.str_nodebug()}"
    return triton_lib.CompilationResult(**json.loads(cached(key, compile_to_json)))


def _launch(call: dict, aliased_results: set[int], inputs: list[int], outputs: list[int]) -> Launch:
    """As in the runtime, the array parameters take the operands and then the results, in order."""
    buffers = iter(inputs + [address for index, address in enumerate(outputs) if index not in aliased_results])
    arguments = []
    for parameter in call[CALL_PARAMETERS]:
        ((kind, (value,)),) = _fields(parameter).items()
        if kind == PARAMETER_ARRAY and _fields(value)[ARRAY_BYTES_TO_ZERO]:
            raise NotImplementedError("zeroed_outputs")
        arguments.append(next(buffers) if kind == PARAMETER_ARRAY else value)
    kernel = _fields(call[CALL_KERNEL][0])
    return Launch(
        ptx=kernel[KERNEL_PTX][0].decode(),
        grid=tuple(sum(call[axis]) for axis in CALL_GRID),  # A field that is zero is left out.
        threads=WARP * sum(kernel[KERNEL_WARPS]),
        shared_bytes=sum(kernel[KERNEL_SHARED_BYTES]),
        arguments=arguments + SCRATCH_POINTERS,
    )


def _fields(message: bytes) -> dict[int, list]:
    """The values of a protocol buffer's fields, by number: bytes for a string or a message, and else the bits."""
    fields, position = collections.defaultdict(list), 0

    def take(count: int) -> bytes:
        nonlocal position
        position += count
        return message[position - count : position]

    def varint() -> int:
        (byte,) = take(1)
        return byte if byte < 128 else byte - 128 + 128 * varint()

    wire_types = {
        0: varint,
        1: lambda: int.from_bytes(take(8), "little"),
        2: lambda: take(varint()),
        5: lambda: int.from_bytes(take(4), "little"),
    }
    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        fields[number].append(wire_types[wire_type]())
    return fields
