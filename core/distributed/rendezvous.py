"""Waits until every worker has started.

TensorFlow's own wait has no timeout and holds the GIL, so it does not even respond to Ctrl-C.
"""

import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

_START_MESSAGE = b"go"


def wait_for_workers(addresses: Sequence[str], rank: int, timeout_seconds: float) -> list[str]:
    """Meet at the chief's address before TensorFlow binds it. Return the addresses of the workers that timed out."""
    host, _, port = addresses[0].rpartition(":")
    address, deadline = (host.strip("[]"), int(port)), time.monotonic() + timeout_seconds
    if rank == 0:
        return [addresses[index] for index in _accept_workers(address, len(addresses), deadline)]
    return [] if _connect_to_chief(address, rank, deadline) else [*addresses[:rank], *addresses[rank + 1 :]]


def _accept_workers(address: tuple[str, int], worker_count: int, deadline: float) -> list[int]:
    missing, connections = set(range(1, worker_count)), []
    with ExitStack() as stack:
        with _create_server(address) as server, suppress(TimeoutError):
            while missing:
                server.settimeout(_get_timeout(deadline))
                connection = stack.enter_context(server.accept()[0])
                connection.settimeout(_get_timeout(deadline))
                if (message := connection.recv(16)).isdigit():
                    missing.discard(int(message))
                    connections.append(connection)
        for connection in () if missing else connections:
            connection.sendall(_START_MESSAGE)
    return sorted(missing)


def _connect_to_chief(address: tuple[str, int], rank: int, deadline: float) -> bool:
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, _get_timeout(deadline)) as chief:
            chief.sendall(str(rank).encode())
            if chief.recv(16) == _START_MESSAGE:
                return True
        time.sleep(0.1)
    return False


def _create_server(address: tuple[str, int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError:  # the host name is that of a service in front of this machine, as in Kubernetes
        return socket.create_server(("", address[1]), family=family)


def _get_timeout(deadline: float) -> float:
    return max(0.001, deadline - time.monotonic())
