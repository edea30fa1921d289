"""Opens the `torch.distributed` key-value store through which the members of a process group find each other."""

import socket

import torch.distributed as dist


def open_store(host: str) -> dist.TCPStore:
    """Starts a `TCPStore` server on a free port of the address `host`, and returns it.

    The socket is opened here because torch, given only a port, would listen on every network interface.
    """
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
