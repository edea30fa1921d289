"""For libraries that take a port number and not an open socket."""

import socket


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]
