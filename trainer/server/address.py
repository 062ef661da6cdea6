"""Binds the address that the server listens on, and refuses one that would open the model to anyone."""

import ipaddress
import socket

from features.runtime.errors import RecmillError


def require_loopback(host: str, port: int) -> None:
    """Raises unless only this machine can reach `host`. A server without a token must pass this check."""
    _, address = _resolve(host, port)
    if not ipaddress.ip_address(str(address[0]).partition("%")[0]).is_loopback:
        raise RecmillError(
            f"--host {host}: anyone who can reach it could use the model. Set RECMILL_TOKEN to ask for a token, or "
            "add --allow-unauthenticated if the server is meant to be open."
        )


def bind_socket(host: str, port: int) -> socket.socket:
    """Binds a socket that does not listen yet, so that a health check is refused at once while the model loads."""
    family, address = _resolve(host, port)
    try:
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[object, ...]]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return family, address


def _cannot_listen(host: str, port: int, error: OSError) -> RecmillError:
    return RecmillError(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port.")
