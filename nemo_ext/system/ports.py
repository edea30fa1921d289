"""Finds addresses on which a run's processes can connect to each other: free TCP ports and Unix socket folders."""

import socket
import tempfile

LOOPBACK = "127.0.0.1"
# Environment variables that keep gloo's and NCCL's sockets on the loopback interface.
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_LONGEST_TEMP_ROOT = 24  # Ray's socket paths add about 80 characters, and a Unix socket allows 107


def free_port(host: str) -> int:
    """Returns a TCP port that is free on `host`. It is not reserved, so another process may still take it first."""
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]


def socket_folder(prefix: str) -> str:
    """Creates a private temporary folder whose path is short enough for Unix sockets. The caller must delete it."""
    root = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix=prefix, dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
