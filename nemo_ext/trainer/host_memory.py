"""Memory on the host for copies of a rank's tensors."""

import torch
from torch import Tensor

from nemo_ext.system.allocator import pin_exact_sizes


def host_bytes(size: int, device: torch.device) -> Tensor:
    """Pinned if the device is a GPU, so that copies run at the bus's speed. Making it is slow, so keep it."""
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8)
    pin_exact_sizes()
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def finish_copies(device: torch.device) -> None:
    """Waits for those that were started with `non_blocking`."""
    if device.type == "cuda":
        torch.cuda.synchronize()
