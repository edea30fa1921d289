"""Where the processes of a group meet."""

import socket

import torch.distributed as dist


def open_store(host: str) -> dist.TCPStore:
    """On a free port of this address. Given only a port, torch would listen on every interface."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
