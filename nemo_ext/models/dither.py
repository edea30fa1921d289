"""Adds LoRA's change to bf16 weights or activations without bias.

A base weight, or a layer's output, is a bf16 number, and an adapter's change to it is often under half of bf16's step.
Rounding their sum to the nearest would give the base back. Here a sum is rounded up with the probability of its
distance from the value below, so a tensor keeps the change on average. The thresholds are fixed, not drawn, so the
result is the same in every layout, refit, export and recomputed pass.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DROPPED_BITS = 0xFFFF  # bf16 is the upper half of fp32
_SCATTERING = 40503  # 2**16 over the golden ratio, whose multiples spread evenly over 16 bits


def dithered(values: Tensor, dtype: torch.dtype, name: str, region: tuple[slice, ...]) -> Tensor:
    """The fp32 `values` in `dtype`. They are this region of the named tensor, in the weight table's layout.

    An element's threshold follows from that name and its place.
    """
    if dtype != torch.bfloat16:
        return values.to(dtype)
    # A sum of one random number for each index is uniform, and independent for any two elements.
    numbers = [_random_numbers(f"{name} {axis}", span) for axis, span in enumerate(region)]
    by_axis = torch.tensor(np.concatenate(numbers), device=values.device).split(list(values.shape))
    noise = by_axis[0]
    for along_axis in by_axis[1:]:
        noise = noise[..., None] + along_axis
    return _rounded(values, noise)


def dithered_sum(outputs: Tensor, change: Tensor, scale: float) -> Tensor:
    """A layer's outputs plus `scale` times the change. An element's threshold follows from the bits of its output."""
    if outputs.dtype != torch.bfloat16:
        return outputs.add(change, alpha=scale)
    return _DitheredSum.apply(outputs, change, scale)


class _DitheredSum(torch.autograd.Function):
    """The rounded sum, with the gradient of the exact one."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, change: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return _rounded(outputs.float().add_(change, alpha=scale), outputs.view(torch.int16).int().mul_(_SCATTERING))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], gradients[0] * ctx.scale, None


def _rounded(values: Tensor, noise: Tensor) -> Tensor:
    """The fp32 values in bf16, cut off after the low 16 bits of `noise` are added to theirs. It overwrites `noise`."""
    bits = noise.bitwise_and_(_DROPPED_BITS).add_(values.view(torch.int32))
    rounded = bits.bitwise_and_(~_DROPPED_BITS).view(torch.float32)
    # CUDA's NaN has every bit of its mantissa set, so the addition would carry it over into a zero.
    return torch.where(values.isnan(), values, rounded).bfloat16()


def _random_numbers(key: str, span: slice) -> np.ndarray:
    """Numbers of 16 bits for these indices. A hash gives the same ones with every library version."""
    return np.frombuffer(hashlib.shake_128(key.encode()).digest(2 * span.stop), "<u2")[span].astype(np.int32)
