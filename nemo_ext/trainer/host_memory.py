"""Allocates CPU buffers for copies of a trainer rank's GPU tensors, and waits for such copies to finish."""

import torch
from torch import Tensor

from nemo_ext.system.allocator import pin_exact_sizes


def host_bytes(size: int, device: torch.device) -> Tensor:
    """Allocates an uninitialised CPU buffer of `size` bytes, to hold copies of tensors that are on `device`.

    The buffer is pinned if the device is a GPU, so that copies run at the bus's speed. Allocating pinned memory is
    slow, so callers should reuse it.
    """
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8)
    pin_exact_sizes()
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def finish_copies(device: torch.device) -> None:
    """Waits for all `non_blocking` copies to or from the device to finish. On a CPU it does nothing."""
    if device.type == "cuda":
        torch.cuda.synchronize()
