"""Binds a worker's HTTP servers to their configured port, or to the next free one."""

import errno
import socket
from collections.abc import Callable

from curbcast.schemas.errors import CurbcastError

WILDCARD_HOST = "0.0.0.0"
_MAX_PORT_ATTEMPTS = 64
_MAX_PORT = 65_535


def bind_next_free_port[S](purpose: str, address: str, bind: Callable[[str, int], S]) -> S:
    """Return `bind(host, port)` for the first free port from `address` on. `purpose` names the server in an error."""
    host, _, port_text = address.rpartition(":")
    first_port = int(port_text)
    for port in range(first_port, min(first_port + _MAX_PORT_ATTEMPTS, _MAX_PORT + 1)):
        try:
            return bind(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise CurbcastError(f"cannot serve {purpose} at {address}: {error.strerror}") from None
    raise CurbcastError(f"cannot serve {purpose}: {address} and the {_MAX_PORT_ATTEMPTS - 1} ports after it are in use")


def get_advertised_address(listener: socket.socket) -> str:
    """Return the HOST:PORT at which other workers reach `listener`. On every interface, that is the host name's IP."""
    host, port = listener.getsockname()
    if host == WILDCARD_HOST:
        try:
            host = socket.gethostbyname(socket.gethostname())
        except OSError as error:
            raise CurbcastError(f"cannot resolve this host's name ({error}): give `api` its IP address") from None
    return f"{host}:{port}"
