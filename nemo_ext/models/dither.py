"""Rounds weights to bf16 without bias, for merging a LoRA adapter into its base.

A base weight is a bf16 number, and an adapter's change to it is often under half of bf16's step. Rounding their sum to
the nearest would give the base back. Here it is rounded up with the probability of its distance from the value below,
so a matrix keeps the change on average. Each element's threshold is fixed by its tensor's name and its place in it.
The result is then the same in every layout, refit and export.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

_DROPPED_BITS = 0xFFFF  # bf16 is the upper half of fp32


def dithered(values: Tensor, dtype: torch.dtype, name: str, region: tuple[slice, ...]) -> Tensor:
    """The fp32 `values` in `dtype`. They are this region of the named tensor, in the weight table's layout."""
    if dtype != torch.bfloat16:
        return values.to(dtype)
    # A sum of one random number for each index is uniform, and independent for any two elements.
    numbers = [_random_numbers(f"{name} {axis}", span) for axis, span in enumerate(region)]
    by_axis = torch.tensor(np.concatenate(numbers), device=values.device).split(list(values.shape))
    noise = by_axis[0]
    for along_axis in by_axis[1:]:
        noise = noise[..., None] + along_axis
    bits = noise.bitwise_and_(_DROPPED_BITS).add_(values.view(torch.int32))
    return bits.bitwise_and_(~_DROPPED_BITS).view(torch.float32).to(dtype)


def _random_numbers(key: str, span: slice) -> np.ndarray:
    """Numbers of 16 bits for these indices. A hash gives the same ones with every library version."""
    return np.frombuffer(hashlib.shake_128(key.encode()).digest(2 * span.stop), "<u2")[span].astype(np.int32)
