"""The address that the server listens on, and who may then use it."""

import ipaddress
import socket

from features.runtime.errors import RecmillError


def require_loopback(host: str, port: int) -> None:
    """For a server that has no token."""
    address = str(_resolved(host, port)[1][0])
    if not ipaddress.ip_address(address.partition("%")[0]).is_loopback:
        raise RecmillError(
            f"--host {host}: anyone who can reach it could use the model. Set RECMILL_TOKEN to ask for a token, or "
            "add --allow-unauthenticated if the server is meant to be open."
        )


def bound_socket(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a health check is refused at once while the model loads."""
    family, address = _resolved(host, port)
    try:
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _resolved(host: str, port: int) -> tuple[socket.AddressFamily, tuple[object, ...]]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return family, address


def _cannot_listen(host: str, port: int, error: OSError) -> RecmillError:
    return RecmillError(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port.")
