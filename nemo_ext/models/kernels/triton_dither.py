"""A Triton kernel that adds a LoRA term to bf16 outputs with stochastic rounding, in one pass over the memory.

It computes what `nemo_ext.models.dither.dithered_sum` computes with nine PyTorch operations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit(do_not_specialize=["rows"])
def dithered_sum_kernel(
    outputs: tl.tensor,
    change: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one block of `outputs + scale * change` to `out`. All three are the bits of bf16 tensors, as int16."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < rows.to(tl.int64) * WIDTH  # as a multiple of a constant, the bound allows wide loads
    bits = tl.load(outputs + index, inside, other=0).to(tl.int32)
    term = (tl.load(change + index, inside, other=0).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    total = (bits << 16).to(tl.float32, bitcast=True) + scale * term
    rounded = (total.to(tl.int32, bitcast=True) + ((bits * MULTIPLIER) & 0xFFFF)) >> 16
    # CUDA's NaN has every bit of its mantissa set, so the addition would carry it over into a zero.
    tl.store(out + index, tl.where(total == total, rounded, 0x7FC0).to(tl.int16), inside)


def fused_dithered_sum(outputs: Tensor, change: Tensor, scale: float, multiplier: int) -> Tensor:
    """Returns `outputs + scale * change` for two bf16 tensors of one shape, rounded stochastically.

    An element's rounding noise is its bits in `outputs` times `multiplier`.
    """
    out, width = outputs.new_empty(outputs.shape), outputs.shape[-1]
    bits = [each.contiguous().view(torch.int16) for each in (outputs, change, out)]
    grid = (triton.cdiv(out.numel(), BLOCK),)
    dithered_sum_kernel[grid](*bits, out.numel() // width, float(scale), width, multiplier, BLOCK)
    return out
