"""What the compiler and the runtime assume about each kind of device."""

import dataclasses
from typing import Literal

Residence = Literal["device", "host", "disk"]


@dataclasses.dataclass(frozen=True)
class DeviceProfile:
    page_size: int
    """Tokens in one page of the KV cache."""
    prefill_buckets: tuple[int, ...]
    """The numbers of tokens that prefill is compiled for. A step is padded to the next one up."""
    decode_buckets: tuple[int, ...]
    """The numbers of sequences that decode is compiled for."""
    bytes_per_multiply: float
    """How many bytes the device reads in the time that it multiplies one weight by one more row."""
    wait_bytes: int
    """How many bytes it could read while it stands idle, because the host needs one step's results to plan the next."""
    narrow_activations: bool
    """Whether layers pass bfloat16 to each other when the weights are bfloat16."""
    is_host: bool
    """Whether its cores and memory are the host's. The host's work then can't overlap a step, and the cache has to
    leave memory for other programs."""
    offloads_to: Residence
    """Where experts stay when they are not on the device."""
    offloading_step_tokens: int
    offloading_sequences: int
    """With experts offloaded, steps may grow this large, so that each expert that is fetched serves many tokens."""

    def activation_dtype(self, weight_dtype: str) -> str:
        return weight_dtype if self.narrow_activations else "float32"

    def cache_budget(self, free_bytes: int) -> int:
        """How much of the free memory the cache takes by default.

        The cache's size is part of each program. It is rounded so that the next start finds the programs compiled.
        """
        if free_bytes <= 1:
            return 0
        if self.is_host:
            return int(2 ** ((free_bytes // 2).bit_length() - 1))
        return free_bytes - free_bytes % 2**26


CPU = DeviceProfile(
    page_size=16,
    # The CPU kernels skip padding rows, so a few far-apart buckets serve.
    prefill_buckets=(8, 32, 128, 512),
    decode_buckets=(1, 4, 16, 32),
    bytes_per_multiply=0.5,  # Measured on two AVX2 cores. A lower figure gave no clear gain on wider ones.
    wait_bytes=2**24,  # Half a millisecond.
    narrow_activations=False,
    is_host=True,
    offloads_to="disk",
    offloading_step_tokens=2048,
    offloading_sequences=256,
)
GPU = DeviceProfile(
    page_size=64,
    # Padding costs a GPU as much as tokens do. Below the first buckets, a step only waits for its weights.
    prefill_buckets=(32, 64, 128, 256, 512, 1024, 2048, 4096, 8192),
    decode_buckets=(8, 16, 32, 64, 128, 256),
    bytes_per_multiply=0.012,  # From an H100's data sheet.
    wait_bytes=2**30,  # An H100 reads this in a third of a millisecond.
    narrow_activations=True,
    is_host=False,
    offloads_to="host",
    offloading_step_tokens=16384,
    offloading_sequences=512,
)


def profile_of(platform: str) -> DeviceProfile:
    return CPU if platform == "cpu" else GPU
