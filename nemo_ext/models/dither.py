"""Deterministic stochastic rounding (dithering), for adding a LoRA update to bf16 weights or activations.

An adapter's change to a bf16 value is often less than half the gap to the next bf16 value, so rounding the sum to the
nearest would lose the change. Here a sum is rounded up with a probability proportional to its distance from the value
below, so a tensor keeps the change on average.

The noise comes from hashes, not from a random generator. The result is therefore the same in every parallel layout,
refit, export and recomputed forward pass.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DROPPED_BITS = 0xFFFF  # bf16 is the upper half of fp32
_HASH_MULTIPLIER = 40503  # 2**16 divided by the golden ratio, so its multiples spread evenly over 16 bits


def dithered(values: Tensor, dtype: torch.dtype, name: str, region: tuple[slice, ...]) -> Tensor:
    """Converts fp32 `values` to `dtype`, using deterministic stochastic rounding if `dtype` is bf16.

    `values` is the given region of the Hugging Face tensor `name`, with experts stacked as [experts, inputs, outputs].
    An element's rounding noise depends only on that name and its index, so the result does not depend on how the tensor
    is sliced.
    """
    if dtype != torch.bfloat16:
        return values.to(dtype)
    # An element's noise is a sum of one random number for each of its indices. Modulo 2**16 that sum is uniform, and
    # independent for any two elements.
    numbers = [_random_numbers(f"{name} {axis}", span) for axis, span in enumerate(region)]
    by_axis = torch.tensor(np.concatenate(numbers), device=values.device).split(list(values.shape))
    noise = by_axis[0]
    for along_axis in by_axis[1:]:
        noise = noise[..., None] + along_axis
    return _rounded(values, noise)


def dithered_sum(outputs: Tensor, change: Tensor, scale: float) -> Tensor:
    """Returns `outputs + scale * change`, using deterministic stochastic rounding if `outputs` is bf16.

    An element's rounding noise is a hash of its bits in `outputs`. The gradient is that of the exact sum.
    """
    if outputs.dtype != torch.bfloat16:
        return outputs.add(change, alpha=scale)
    return _DitheredSum.apply(outputs, change, scale)


class _DitheredSum(torch.autograd.Function):
    """Computes a stochastically rounded bf16 sum, with the gradient of the exact sum."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, change: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        if outputs.is_cuda:
            from nemo_ext.models.kernels.triton_dither import fused_dithered_sum

            return fused_dithered_sum(outputs, change, scale, _HASH_MULTIPLIER)
        return _rounded(
            outputs.float().add_(change, alpha=scale), outputs.view(torch.int16).int().mul_(_HASH_MULTIPLIER)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], gradients[0] if ctx.scale == 1 else gradients[0] * ctx.scale, None


def _rounded(values: Tensor, noise: Tensor) -> Tensor:
    """Rounds fp32 values to bf16 by adding the low 16 bits of `noise` to their bits and truncating.

    `noise` is overwritten.
    """
    bits = noise.bitwise_and_(_DROPPED_BITS).add_(values.view(torch.int32))
    rounded = bits.bitwise_and_(~_DROPPED_BITS).view(torch.float32)
    # CUDA's NaN has every bit of its mantissa set, so the addition would carry it over into a zero.
    return torch.where(values.isnan(), values, rounded).bfloat16()


def _random_numbers(key: str, span: slice) -> np.ndarray:
    """Returns a pseudo-random 16-bit number for each index in `span`, determined by `key` and the index.

    A hash is used because it gives the same numbers with every version of every library.
    """
    return np.frombuffer(hashlib.shake_128(key.encode()).digest(2 * span.stop), "<u2")[span].astype(np.int32)
