"""The RMS normalisation of Gated DeltaNet's output, which is then multiplied by the SiLU of a gate."""

import torch.nn.functional as F
from torch import Tensor


def gated_norm(output: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises each head of `output`, which is [tokens, heads, size], and gates it. Computes in fp32, in PyTorch."""
    return (F.rms_norm(output.float(), weight.shape, weight.float(), eps) * F.silu(gate.float())).to(output.dtype)


def fla_gated_norm(output: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computes `gated_norm` in one of flash-linear-attention's Triton kernels, without fp32 copies of the tensors."""
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(output, gate, weight, None, activation="swish", eps=eps)
