"""Takes the server's address."""

import errno
import resource
import socket
from contextlib import suppress

from shepherd_svc.system.errors import SetupError

_OPEN_FILES = 1 << 20


def bind(host: str, port: int) -> socket.socket:
    """Bound but not listening, so that a taken port is found before a model is loaded."""
    try:
        name = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
        family, kind, _, _, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
    except (socket.gaierror, UnicodeError):
        raise SetupError(f"--host '{host}' is not an address or a known name.") from None
    listener = socket.socket(family, kind)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        flag = "--host" if error.errno == errno.EADDRNOTAVAIL else "--port"
        message = f"Can't listen on {host}, port {port}: {error.strerror}. Choose another {flag}."
        raise SetupError(message) from None
    return listener


def allow_many_connections() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if most == resource.RLIM_INFINITY else most
    with suppress(ValueError, OSError):  # macOS has a lower ceiling that it does not report
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
