"""What a kernel is told about the device that it will run on."""

import dataclasses
from typing import Any, Literal

Dtype = Literal["float32", "bfloat16"]
DRIVER_SHARED_BYTES = 1024
"""The shared memory that the driver keeps for itself in each block."""


@dataclasses.dataclass(frozen=True)
class Card:
    """What kernels need to know about a GPU. A real device tells all of it."""

    device_kind: str
    capability: tuple[int, int]
    cores: int
    shared_bytes_per_core: int

    @property
    def sm(self) -> str:
        major, minor = self.capability
        return f"sm_{major}{minor}"

    @property
    def shared_bytes_per_block(self) -> int:
        return self.shared_bytes_per_core - DRIVER_SHARED_BYTES

    @staticmethod
    def of(device: Any) -> "Card":
        major, minor = map(int, device.compute_capability.split("."))
        shared_bytes = device.shared_memory_per_block_optin + DRIVER_SHARED_BYTES
        return Card(device.device_kind, (major, minor), device.core_count, shared_bytes)


@dataclasses.dataclass(frozen=True)
class Machine:
    """What kernels are to run on, and the dtype of the weights."""

    platform: str
    dtype: Dtype
    card: Card | None = None
    """Which GPU, if the platform is CUDA."""
    cpu_build: str = "best"
    """Which build of the C++ library, if the platform is the CPU."""
