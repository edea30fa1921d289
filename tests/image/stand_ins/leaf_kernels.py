"""Transformer Engine's CUDA and Triton kernels in plain PyTorch, under their names and with their arguments.

Like the real ones they sum in fp32 and round once. An option that a stand-in does not implement fails an assertion.
"""

import itertools

import torch
import transformer_engine_torch as tex

DTYPES = {int(tex.DType.kFloat32): torch.float32, int(tex.DType.kBFloat16): torch.bfloat16}


def _product(a, transpose_a, b, transpose_b):
    """cuBLAS is column-major, so its A B is our B A."""
    assert a.dtype == b.dtype, f"cuBLAS cannot multiply {a.dtype} with {b.dtype}"
    left, right = b.flatten(0, -2).float(), a.flatten(0, -2).float()
    product = (left.T if transpose_b else left) @ (right.T if transpose_a else right)
    return product if transpose_b else product.unflatten(0, b.shape[:-1])


def _store(product, out, accumulate):
    product = product.reshape(out.shape)
    return out.copy_(product + out if accumulate else product)


def generic_gemm(
    a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, bias_dtype, gelu, gelu_in, grad, workspace,
    workspace_size, accumulate, split_accumulator, alpha=1.0, comm_overlap=None, **_,
):  # fmt: skip
    assert quantizer is None and comm_overlap is None and not gelu and alpha == 1
    product, bias_gradient = _product(a, transpose_a, b, transpose_b), None
    if bias is not None and grad:
        bias_gradient = b.flatten(0, -2).float().sum(0).to(bias.dtype)
    elif bias is not None:
        product = product + bias
    if out is None:
        out = product.to(a.dtype if dtype is None else DTYPES[int(dtype)])
    else:
        _store(product, out, accumulate)
    return out, bias_gradient, None, None


def te_general_grouped_gemm(
    a, transpose_a, b, transpose_b, out, dtype, splits, biases, bias_dtype, single_output, gelu_in, grad, workspaces,
    workspace_size, accumulate, *_,
):  # fmt: skip
    assert not any(bias.numel() for bias in biases)
    outs = out[0].split(list(splits)) if single_output else out
    for own_a, own_b, own_out in zip(a, b, outs, strict=True):
        _store(_product(own_a, transpose_a, own_b, transpose_b), own_out, accumulate)
    return biases


def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, sm_margin, zero_centred):
    assert out is None and quantizer is None
    weight = weight.float() + zero_centred
    inverse_rms = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    return (x * inverse_rms * weight).to(DTYPES[int(dtype)]), None, inverse_rms.flatten()


def rmsnorm_bwd(gradient, x, inverse_rms, weight, sm_margin, zero_centred):
    scale, gradient = inverse_rms[:, None], gradient.float().flatten(0, -2)
    normed, weighted = x.flatten(0, -2) * scale, gradient * (weight.float() + zero_centred)
    of_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    return of_x.view(x.shape).to(x.dtype), (gradient * normed).sum(0).to(weight.dtype)


def _turned(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def _cos_and_sin(x, angles, starts, layout, interleaved, offsets, context_size, context_rank):
    assert layout == tex.NVTE_QKV_Format.NVTE_SBHD and not interleaved and starts is None and offsets is None
    # With a context size above 1 the kernel would pick this rank's rows from the angles, which ours already are.
    assert context_size == 1 and angles.shape[:3] == (len(x), 1, 1) and angles.dtype == torch.float32
    return angles.cos(), angles.sin()


def fused_rope_forward(x, *arguments):
    """What lies beyond the angles' width passes through."""
    cos, sin = _cos_and_sin(x, *arguments)
    turning, rest = x.tensor_split([cos.shape[-1]], dim=-1)
    return torch.cat([(turning * cos + _turned(turning) * sin).to(x.dtype), rest], dim=-1)


def fused_rope_backward(gradient, *arguments):
    cos, sin = _cos_and_sin(gradient, *arguments)
    turning, rest = gradient.tensor_split([cos.shape[-1]], dim=-1)
    return torch.cat([(turning * cos - _turned(turning * sin)).to(gradient.dtype), rest], dim=-1)


def _attention(query, key, value, query_offsets, key_offsets, scale, bottom_right):
    outputs = []
    for queries, keys in zip(
        *(itertools.pairwise(each.tolist()) for each in (query_offsets, key_offsets)), strict=True
    ):
        own_query = query[slice(*queries)].float()
        repeats = query.shape[1] // key.shape[1]
        own_key, own_value = (each[slice(*keys)].float().repeat_interleave(repeats, dim=1) for each in (key, value))
        sees = torch.ones(len(own_query), len(own_key), dtype=torch.bool)
        sees = sees.tril(len(own_key) - len(own_query) if bottom_right else 0)
        scores = torch.einsum("qhd,khd->hqk", own_query, own_key) * scale
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), own_value))
    return torch.cat(outputs).to(query.dtype)


def _require_plain_causal(layout, mask, window, dropout):
    assert layout == tex.NVTE_QKV_Layout.NVTE_THD_THD_THD and "PADDING_CAUSAL" in mask.name
    assert tuple(window) == (-1, 0) and dropout == 0


def fused_attn_fwd(
    most_queries, most_keys, is_training, scale, dropout, set_zero, layout, out_format, scale_format, bias_type, mask,
    softmax_type, window, bottom_right, query_offsets, key_offsets, query, key, value, *_,
):  # fmt: skip
    _require_plain_causal(layout, mask, window, dropout)
    assert query_offsets.diff().max() <= most_queries and key_offsets.diff().max() <= most_keys
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and query.dtype == torch.bfloat16
    statistics, random_state = torch.zeros(*query.shape[:2], 1), torch.zeros(2, dtype=torch.long)
    return [_attention(query, key, value, query_offsets, key_offsets, scale, bottom_right), statistics, random_state]


def fused_attn_bwd(
    most_queries, most_keys, scale, dropout, set_zero, layout, out_format, gradient_format, gradient_layout,
    scale_format, gradient_scale_format, bias_type, mask, softmax_type, window, bottom_right, deterministic,
    query_offsets, key_offsets, query, key, value, out, gradient, *_,
):  # fmt: skip
    _require_plain_causal(layout, mask, window, dropout)
    inputs = [each.detach().requires_grad_() for each in (query, key, value)]
    with torch.enable_grad():
        again = _attention(*inputs, query_offsets, key_offsets, scale, bottom_right)
    return [*torch.autograd.grad(again, inputs, gradient), None, None]


def get_fused_attn_backend(parameters):
    """The real one asks cuDNN, about the GPU at hand."""
    return tex.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""


def get_num_cublas_streams():
    return 4


def fused_topk_with_score_function_fwd(
    logits, top_k, softmax_first, groups, top_groups, scale, score, bias, map_format, indices
):  # fmt: skip
    assert score == "softmax" and not (softmax_first or groups or scale) and bias is None and indices is None
    best, chosen = logits.topk(top_k)
    probabilities = torch.zeros_like(logits).scatter(1, chosen, best.softmax(1))
    return probabilities, torch.zeros_like(logits, dtype=torch.bool).scatter(1, chosen, True), probabilities.clone()


def fused_topk_with_score_function_bwd(routing, probabilities, gradient, out, *_):
    out.copy_(probabilities * (gradient - (gradient * probabilities).sum(1, keepdim=True)))


def multi_tensor_l2norm(chunk, skip, lists, per_tensor):
    norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
    return norms.norm()[None], norms


def multi_tensor_scale(chunk, skip, lists, factor):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * factor)


def multi_tensor_adam(chunk, skip, lists, lr, beta1, beta2, eps, step, decoupled, corrects_bias, weight_decay):
    assert decoupled and corrects_bias and len(lists) == 4
    for gradient, weight, mean, square in zip(*lists, strict=True):
        mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight.data -= lr * (direction + weight_decay * weight.data)


# The Triton kernels that sort tokens by expert. Their map is theirs alone to read; ours has each pair's row, or -1.


def make_row_id_map(routing, tokens, experts):
    chosen = routing.bool().T
    rows = chosen.flatten().cumsum(0).view_as(chosen) - 1
    row_map = torch.full((tokens, 2 * experts + 1), -1, dtype=torch.int32)
    row_map[:, :experts] = torch.where(chosen, rows, -1).T
    return row_map


def _pairs(row_map, experts):
    """The token and the expert of each sorted row."""
    expert, token = (row_map[:, :experts].T >= 0).nonzero(as_tuple=True)
    return token, expert


def permute_with_mask_map(x, row_map, probabilities, scale, padding, tokens, experts, rows, hidden, scale_size):
    token, expert = _pairs(row_map, experts)
    assert scale is None and padding is None and len(token) == rows
    return x[token], None, None if probabilities is None else probabilities[token, expert]


def unpermute_with_mask_map(x, row_map, weights, probabilities, padding, tokens, experts, hidden):
    assert weights is None and padding is None
    token, expert = _pairs(row_map, experts)
    merged = torch.zeros(tokens, hidden).index_add(0, token, x.float()).to(x.dtype)
    if probabilities is None:
        return merged, None
    return merged, probabilities.new_zeros(tokens, experts).index_put((token, expert), probabilities)


def make_chunk_sort_map(sizes, order, tokens, chunks):
    """Where each row goes."""
    rows = torch.arange(tokens).split(sizes.tolist())
    return torch.cat([rows[index] for index in order.tolist()]).argsort().int()


def sort_chunks_by_map(x, row_map, probabilities, tokens, hidden, is_forward):
    sources = row_map.argsort() if is_forward else row_map.long()
    return x[sources], None if probabilities is None else probabilities[sources]


CUDA = (
    generic_gemm,
    te_general_grouped_gemm,
    rmsnorm_fwd,
    rmsnorm_bwd,
    fused_rope_forward,
    fused_rope_backward,
    fused_attn_fwd,
    fused_attn_bwd,
    fused_topk_with_score_function_fwd,
    fused_topk_with_score_function_bwd,
    get_fused_attn_backend,
    get_num_cublas_streams,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_adam,
)
CUDA_KERNELS = {kernel.__name__: kernel for kernel in CUDA} | {"multi_tensor_scale_tensor": multi_tensor_scale}
TRITON = (make_row_id_map, permute_with_mask_map, unpermute_with_mask_map, make_chunk_sort_map, sort_chunks_by_map)
TRITON_KERNELS = {kernel.__name__: kernel for kernel in TRITON}
