"""Several hosts that run one model. Each runs the same requests in the same order; the first speaks for all."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tomlm.core.errors import TomlmError

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


def join(coordinator: str | None, hosts: int | None, index: int | None) -> None:
    """Wait for the other hosts. It must come before any other use of JAX."""
    if coordinator is None or hosts is None or index is None:
        raise TomlmError("--coordinator, --hosts and --host-index go together. Give all three, on every host.")
    name, _, port = coordinator.rpartition(":")
    if not (name and port.isdecimal() and 0 < int(port) < 2**16):
        raise TomlmError(f"--coordinator takes the first host's ADDRESS:PORT, not '{coordinator}'.")
    if not 0 <= index < hosts:
        raise TomlmError(f"--host-index must be from 0 to one less than --hosts ({hosts}), not {index}.")
    bind_to = coordinator if name in _LOOPBACK else None  # JAX would listen on every interface.
    jax.distributed.initialize(
        coordinator, hosts, index, cluster_detection_method="deactivate", coordinator_bind_address=bind_to
    )


def from_first_host(value: Any) -> Any:
    """The first host's JSON value, on every host. What the others pass is ignored."""
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(data.size)))
    padded = np.resize(data, 1 << size.bit_length())  # Each distinct size would compile a program.
    return json.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8)[:size].tobytes())
