"""Cards that can be compiled for without being there, and the card that is."""

import dataclasses
import math

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from tomlm.core.kernels.machine import Card

AXES = ("ep", "tp")
GPUS_PER_HOST = 8
KIB, MIB = 2**10, 2**20


def local_card() -> Card | None:
    """JAX's default device, if that is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    return Card.of(device) if "cuda" in device.client.platform_version.lower() else None


def is_local(card: Card | None) -> bool:
    """Whether this is the kind of card that the process runs on, and not one that it only compiles for."""
    local = local_card()
    return card is not None and local is not None and card.device_kind == local.device_kind


@dataclasses.dataclass(frozen=True)
class Datasheet(Card):
    """A card by its maker's figures, which are enough for XLA to compile for it in its absence."""

    memory_bytes: int
    bytes_per_second: int
    lanes_per_core: int
    threads_per_core: int
    clock_ghz: float
    l2_bytes: int
    nvlinks: int
    pcie_generation: int

    @property
    def card(self) -> Card:
        return Card(self.device_kind, self.capability, self.cores, self.shared_bytes_per_core)

    @property
    def host_bytes_per_second(self) -> float:
        """The most that sixteen PCIe lanes carry one way."""
        return {4: 31.5e9, 5: 63e9}[self.pcie_generation]

    def abstract_mesh(self, ep: int = 1, tp: int = 1) -> AbstractMesh:
        """A mesh that is enough to trace and export for this card, with no CUDA installed."""
        device = AbstractDevice(self.device_kind, self.cores, "gpu")
        return AbstractMesh((ep, tp), AXES, (AxisType.Auto, AxisType.Auto), abstract_device=device)

    def mesh(self, ep: int = 1, tp: int = 1) -> Mesh:
        """Devices that compile and cannot run, eight to a host. They need the CUDA build of JAX, but no driver."""
        count = ep * tp
        hosts, per_host = math.ceil(count / GPUS_PER_HOST), min(count, GPUS_PER_HOST)
        topology = topologies.get_topology_desc(
            self.device_kind, "cuda", target_config=self._description(), topology=f"1x{hosts}x{per_host}"
        )
        return Mesh(np.array(topology.devices[:count]).reshape(ep, tp), AXES)

    def _description(self) -> str:
        """The card as XLA's GpuTargetConfigProto, in text."""
        # Without the versions XLA leaves custom calls out of CUDA graphs. The links decide its all-reduce.
        major, minor = self.capability
        memory_bytes = self.memory_bytes * 5 // 4  # XLA prints an error if the arguments take over 80% of this.
        features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        return f"""
        gpu_device_info {{
          core_count: {self.cores} fpus_per_core: {self.lanes_per_core} clock_rate_ghz: {self.clock_ghz}
          device_memory_size: {memory_bytes} memory_bandwidth: {self.bytes_per_second}
          l2_cache_size: {self.l2_bytes}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {self.threads_per_core}
          shared_memory_per_block: {48 * KIB} shared_memory_per_block_optin: {self.shared_bytes_per_block}
          shared_memory_per_core: {self.shared_bytes_per_core}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
          dnn_version: "9.29.0"
          device_interconnect_info {{ active_links: {self.nvlinks} }}
          cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
        }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 29 }} device_description_str: "{self.device_kind}"
        """


TARGETS = {
    "h100": Datasheet(
        device_kind="NVIDIA H100 80GB HBM3",
        capability=(9, 0),
        memory_bytes=79 * 1024 * MIB,
        bytes_per_second=3_350 * 10**9,
        cores=132,
        lanes_per_core=128,
        threads_per_core=2048,
        clock_ghz=1.98,
        l2_bytes=50 * MIB,
        shared_bytes_per_core=228 * KIB,
        nvlinks=18,
        pcie_generation=5,
    ),
    "a100": Datasheet(
        device_kind="NVIDIA A100-SXM4-80GB",
        capability=(8, 0),
        memory_bytes=79 * 1024 * MIB,
        bytes_per_second=2_039 * 10**9,
        cores=108,
        lanes_per_core=64,
        threads_per_core=2048,
        clock_ghz=1.41,
        l2_bytes=40 * MIB,
        shared_bytes_per_core=164 * KIB,
        nvlinks=12,
        pcie_generation=4,
    ),
    "rtx4090": Datasheet(
        device_kind="NVIDIA GeForce RTX 4090",
        capability=(8, 9),
        memory_bytes=24_064 * MIB,
        bytes_per_second=1_008 * 10**9,
        cores=128,
        lanes_per_core=128,
        threads_per_core=1536,
        clock_ghz=2.52,
        l2_bytes=72 * MIB,
        shared_bytes_per_core=100 * KIB,
        nvlinks=0,
        pcie_generation=4,
    ),
    "rtx3090": Datasheet(
        device_kind="NVIDIA GeForce RTX 3090",
        capability=(8, 6),
        memory_bytes=24_064 * MIB,
        bytes_per_second=936 * 10**9,
        cores=82,
        lanes_per_core=128,
        threads_per_core=1536,
        clock_ghz=1.695,
        l2_bytes=6 * MIB,
        shared_bytes_per_core=100 * KIB,
        nvlinks=0,
        pcie_generation=4,
    ),
    "l4": Datasheet(
        device_kind="NVIDIA L4",
        capability=(8, 9),
        memory_bytes=22_528 * MIB,
        bytes_per_second=300 * 10**9,
        cores=58,
        lanes_per_core=128,
        threads_per_core=1536,
        clock_ghz=2.04,
        l2_bytes=48 * MIB,
        shared_bytes_per_core=100 * KIB,
        nvlinks=0,
        pcie_generation=4,
    ),
    "rtx5090": Datasheet(
        device_kind="NVIDIA GeForce RTX 5090",
        capability=(12, 0),
        memory_bytes=32_000 * MIB,
        bytes_per_second=1_792 * 10**9,
        cores=170,
        lanes_per_core=128,
        threads_per_core=1536,
        clock_ghz=2.41,
        l2_bytes=96 * MIB,
        shared_bytes_per_core=100 * KIB,
        nvlinks=0,
        pcie_generation=5,
    ),
    "b200": Datasheet(
        device_kind="NVIDIA B200",
        capability=(10, 0),
        memory_bytes=178 * 1024 * MIB,
        bytes_per_second=7_700 * 10**9,
        cores=148,
        lanes_per_core=128,
        threads_per_core=2048,
        clock_ghz=1.965,
        l2_bytes=126 * MIB,
        shared_bytes_per_core=228 * KIB,
        nvlinks=18,
        pcie_generation=5,
    ),
}
