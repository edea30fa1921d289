"""Transformer Engine's CUDA kernels for fake tensors: they check their inputs, and allocate their outputs."""

import torch
from torch.utils._pytree import tree_leaves

from tests.image.stand_ins import leaf_kernels


def on_the_gpu(*arguments):
    tensors = [each for each in tree_leaves(arguments) if torch.is_tensor(each) and each.numel()]
    assert all(each.is_cuda for each in tensors), f"a kernel got tensors on {[str(each.device) for each in tensors]}"


def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, *_, **__):
    assert a.dtype == b.dtype, f"cuBLAS cannot multiply {a.dtype} with {b.dtype}"
    rows = b.shape[-1:] if transpose_b else b.shape[:-1]
    columns = a.shape[0] if transpose_a else a.shape[-1]
    if out is None:
        out = a.new_empty(*rows, columns, dtype=a.dtype if dtype is None else leaf_kernels.DTYPES[int(dtype)])
    return out, None, None, None


def te_general_grouped_gemm(a, transpose_a, b, transpose_b, out, dtype, splits, biases, *_):
    assert a[0].dtype == b[0].dtype
    return biases


def rmsnorm_fwd(x, *_):
    return torch.empty_like(x), None, x.new_empty(x.shape[:-1].numel(), dtype=torch.float32)


def rmsnorm_bwd(gradient, x, inverse_rms, weight, *_):
    return torch.empty_like(x), torch.empty_like(weight)


def fused_rope(x, *_):
    return x.new_empty(x.shape)


def fused_attn_fwd(*arguments):
    query = arguments[16]
    statistics = query.new_empty(*query.shape[:2], 1, dtype=torch.float32)
    return [torch.empty_like(query), statistics, query.new_empty(2, dtype=torch.long)]


def fused_attn_bwd(*arguments):
    return [*map(torch.empty_like, arguments[19:22]), None, None]


def multi_tensor_l2norm(chunk, skip, lists, per_tensor):
    return skip.new_empty(1, dtype=torch.float32), None


def in_place(*_):
    """Returns nothing, and allocates nothing."""


def _checked(kernel):
    def call(*args, **kwargs):
        on_the_gpu(args, kwargs)
        return kernel(*args, **kwargs)

    return call


_SAME_NAME = (generic_gemm, te_general_grouped_gemm, rmsnorm_fwd, rmsnorm_bwd, fused_attn_fwd, fused_attn_bwd)
_KERNELS = {kernel.__name__: kernel for kernel in (*_SAME_NAME, multi_tensor_l2norm)}
_KERNELS |= dict.fromkeys(("fused_rope_forward", "fused_rope_backward"), fused_rope)
_KERNELS |= dict.fromkeys(("multi_tensor_scale", "multi_tensor_scale_tensor", "multi_tensor_adam"), in_place)
CUDA_KERNELS = leaf_kernels.CUDA_KERNELS | {name: _checked(kernel) for name, kernel in _KERNELS.items()}
