"""Keeps Megatron's, Transformer Engine's and flash-linear-attention's kernels from compiling for new batch sizes.

Triton compiles a kernel separately for an integer argument that is 1, a multiple of 16, or neither. Some of these
libraries' kernels take the number of tokens as such an argument, or are tuned again as it grows. In training, one rank
would then stop to compile while all the others wait for it.
"""

from typing import Any

import torch

NEEDED_BY = {"megatron-core": "==0.21.*", "transformer-engine": "==2.21.*", "fla-core": "==0.6.*"}

_ROW_MAP_BLOCK = 1024  # the tokens that one program of Transformer Engine's row map covers


def generalise_permutation(experts: int, most_tokens: int, device: torch.device) -> None:
    """Makes Transformer Engine's kernels that sort tokens by expert serve batches of any size up to `most_tokens`.

    One of them has a variant for each power of two of the size. Those are all compiled here.
    """
    from transformer_engine.pytorch.triton import permutation

    for kernel in ("_row_id_map_pass_1_kernel", "_row_id_map_pass_2_kernel", "_permute_kernel"):
        _ignore(getattr(permutation, kernel), "num_tokens", "num_out_tokens")
    for kernel in ("_permute_kernel", "_unpermute_kernel", "_sort_chunks_by_map_kernel"):
        getattr(permutation, kernel).cache_results = True  # keeps what tuning finds beside the compiled kernels
    for doublings in range((most_tokens // _ROW_MAP_BLOCK).bit_length() + 1):
        tokens = _ROW_MAP_BLOCK << doublings
        permutation.make_row_id_map(torch.zeros(tokens, experts, dtype=torch.bool, device=device), tokens, experts)


def generalise_swiglu() -> None:
    """Makes Megatron's fused SwiGLU compile once, for batches of any size."""
    from megatron.core.fusions import fused_swiglu_triton

    for kernel in (fused_swiglu_triton._fwd_kernel_mr, fused_swiglu_triton._bwd_kernel_mr):
        _ignore(kernel, "n_rows")


def generalise_gated_norm() -> None:
    """Makes flash-linear-attention's gated normalisation compile and tune once, for batches of any size."""
    from fla.modules.norm import fused_norm_gate

    for kernel in (fused_norm_gate.layer_norm_gated_fwd_kernel, fused_norm_gate.layer_norm_gated_bwd_kernel):
        _ignore(kernel, "NB", "BS")


def _ignore(kernel: Any, *arguments: str) -> None:
    """Stops a Triton kernel from being tuned for, or specialised on, the values of the named arguments."""
    while not hasattr(kernel, "params"):  # a tuner, or heuristics, around the kernel
        if hasattr(kernel, "keys"):
            kernel.keys = [key for key in kernel.keys if key not in arguments]
        kernel = kernel.fn
    for parameter in kernel.params:
        parameter.do_not_specialize |= parameter.name in arguments
    kernel.device_caches.clear()
