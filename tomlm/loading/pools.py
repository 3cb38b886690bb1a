"""The size of the KV pool on a card that need not be here."""

from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.cuda import MEMORY_FRACTION
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.runtime.schedule.cache import sizing


def usable_bytes(target: str) -> int:
    """The memory that a command takes of this card."""
    return int(TARGETS[target].memory_bytes * MEMORY_FRACTION)


def target_pool(manifest: Manifest, target: str, kv_memory: int | None = None) -> sizing.PoolSize:
    """The pool that a model gets on an otherwise empty card."""
    free = usable_bytes(target) - manifest.weight_bytes_per_device
    if kv_memory is not None and kv_memory > free:
        raise TomlmError(f"--kv-memory is {kv_memory:,} bytes, and the weights leave {max(free, 0):,} on the {target}.")
    return sizing.size_pool(manifest, kv_memory or sizing.default_budget(manifest, free))
