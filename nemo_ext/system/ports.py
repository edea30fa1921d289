"""Addresses for a run's processes to meet at: free ports, the loopback interface, and Unix sockets."""

import socket
import tempfile

LOOPBACK = "127.0.0.1"
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_LONGEST_TEMP_ROOT = 24  # Ray's socket paths add about 80 characters, and a Unix socket allows 107


def free_port(host: str) -> int:
    """A port that was free a moment ago; another process may still take it first."""
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]


def socket_folder(prefix: str) -> str:
    """A new private folder whose path leaves room for the names of sockets. The caller removes it."""
    root = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix=prefix, dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
