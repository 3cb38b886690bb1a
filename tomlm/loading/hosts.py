"""How hosts meet: on `jax.distributed`, and on a connection from the first host to each of the others."""

import secrets
import socket
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import jax
import numpy as np
from jax.experimental import multihost_utils

from tomlm.core.errors import TomlmError
from tomlm.runtime.execute.hosts import Followers

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_KEY_BYTES = 32
_CONNECT_SECONDS = 60


def join(coordinator: str | None, hosts: int | None, index: int | None) -> Followers | Connection:
    """Wait for the other hosts. It must come before any other use of JAX.

    The first host gets its followers, and each of those gets its connection to the first.
    """
    if coordinator is None or hosts is None or index is None:
        raise TomlmError("--coordinator, --hosts and --host-index go together. Give all three, on every host.")
    name, _, port = coordinator.rpartition(":")
    if not (name and port.isdecimal() and 0 < int(port) < 2**16):
        raise TomlmError(f"--coordinator takes the first host's ADDRESS:PORT, not '{coordinator}'.")
    if not 0 <= index < hosts:
        raise TomlmError(f"--host-index must be from 0 to one less than --hosts ({hosts}), not {index}.")
    is_local = name in _LOOPBACK
    bind_to = coordinator if is_local else None  # JAX would listen on every interface.
    # JAX would swallow SIGTERM. That suits only a follower, which must last while the first host drains.
    jax.config.update("jax_enable_preemption_service", index != 0)
    jax.distributed.initialize(
        coordinator, hosts, index, cluster_detection_method="deactivate", coordinator_bind_address=bind_to
    )
    address = name.strip("[]")
    try:
        return _connect(address, index) if index else _gather(address, is_local, hosts)
    except (OSError, EOFError) as error:
        raise TomlmError(f"The hosts could not connect to {name}: {error}. Allow TCP on any port among them.") from None


def _gather(address: str, is_local: bool, hosts: int) -> Followers:
    family, key = socket.getaddrinfo(address, None)[0][0], secrets.token_bytes(_KEY_BYTES)
    connections = {}
    with socket.create_server((address if is_local else "", 0), family=family, backlog=hosts) as server:
        server.settimeout(_CONNECT_SECONDS)
        _from_first_host(server.getsockname()[1], key)
        for _ in range(1, hosts):
            connection = _as_connection(server.accept()[0])
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            connections[int(connection.recv_bytes(16))] = connection
    Followers.current = Followers(connections)
    return Followers.current


def _connect(address: str, index: int) -> Connection:
    port, key = _from_first_host(0, bytes(_KEY_BYTES))
    connection = _as_connection(socket.create_connection((address, port), _CONNECT_SECONDS))
    answer_challenge(connection, key)
    deliver_challenge(connection, key)  # A follower unpickles what it is sent, so it must know who sends it.
    connection.send_bytes(str(index).encode())
    return connection


def _from_first_host(port: int, key: bytes) -> tuple[int, bytes]:
    shared = multihost_utils.broadcast_one_to_all(np.array([port, *key], np.int32)).tolist()
    return shared[0], bytes(shared[1:])


def _as_connection(link: socket.socket) -> Connection:
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(link.detach())
