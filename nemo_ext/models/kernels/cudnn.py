"""What the vision tower may ask of cuDNN."""

import torch


def configure_cudnn() -> None:
    """For the whole process, which must be a worker's own."""
    # On an H100, SDPA prefers cuDNN, which builds a plan for each new shape. The tower meets one with most images.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Or an fp32 run would embed its patches with 10 bits of mantissa.
    torch.backends.cudnn.allow_tf32 = False
