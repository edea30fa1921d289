"""For libraries that take a port number and not an open socket."""

import socket


def free_port(host: str) -> int:
    """One that was free a moment ago; another process may still take it first."""
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]
