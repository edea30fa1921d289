"""Turns off the cuDNN features that make the vision tower slow or imprecise."""

import torch


def configure_cudnn() -> None:
    """Disables cuDNN's attention kernel and TF32 convolutions.

    The settings affect the whole process, so call this only in a worker process.
    """
    # On an H100, SDPA prefers cuDNN, which builds a plan for each new shape, and most images have a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # With TF32, the patch embedding's convolution would keep only 10 bits of mantissa in an fp32 run.
    torch.backends.cudnn.allow_tf32 = False
