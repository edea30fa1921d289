"""For distillation: a teacher's likeliest tokens, and a student's log-probs of those. Neither holds all logits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_ext.models.kernels.logprobs import SLICE_LOGITS, Softmax, TorchHead, head_of


@torch.no_grad()
def top_tokens(hidden: Tensor, weight: Tensor, count: int, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """Their log-probs and their ids, each [tokens, count]."""
    head = head_of(hidden, weight, torch.zeros(len(hidden), dtype=torch.long, device=hidden.device), softmax)
    best = torch.full((len(hidden), count), -torch.inf, device=hidden.device)
    ids, normalizer = torch.zeros_like(best, dtype=torch.long), best[:, 0]
    for rows in head.slices() if len(hidden) else ():
        logits = TorchHead.logits(head, rows)
        normalizer = torch.logaddexp(normalizer, logits.logsumexp(1))
        values, places = logits.topk(min(count, logits.shape[1]))
        best, ids = _best([best, values], [ids, places + softmax.first_id + rows.start], count)
    if len(hidden) and softmax.group is not None and softmax.group.size() > 1:
        best, ids = _best(_gathered(best, softmax.group), _gathered(ids, softmax.group), count)
        normalizer = torch.stack(_gathered(normalizer, softmax.group)).logsumexp(0)
    return best - normalizer[:, None], ids


def _best(values: list[Tensor], ids: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    best, places = torch.cat(values, dim=1).topk(count)
    return best, torch.cat(ids, dim=1).gather(1, places)


def _gathered(tensor: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group=group)
    return parts


def picked_logits(hidden: Tensor, weight: Tensor, ids: Tensor, softmax: Softmax) -> Tensor:
    """fp32 [tokens, picks], after the temperature. As with `target_logprobs`, the caller sums `hidden`'s gradient."""
    return _PickedLogits.apply(hidden, weight, ids - softmax.first_id, softmax.group) / softmax.temperature


class _PickedLogits(torch.autograd.Function):
    """The weight's rows are gathered for a few tokens at a time, and again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        rows = ids.clamp(0, len(weight) - 1)
        is_here = rows == ids
        logits = torch.empty_like(rows, dtype=torch.float32)
        for part in _parts(hidden, rows):
            logits[part] = (weight[rows[part]].float() @ hidden[part, :, None].float())[..., 0]
        logits *= is_here
        if len(hidden) and group is not None and group.size() > 1:
            dist.all_reduce(logits, group=group)
        ctx.save_for_backward(hidden, weight, rows, is_here)
        return logits

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, rows, is_here = ctx.saved_tensors
        gradient, of_hidden = grads[0] * is_here, torch.empty_like(hidden)
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for part in _parts(hidden, rows):
            of_hidden[part] = (gradient[part, None] @ weight[rows[part]].float())[:, 0]
            if of_weight is not None:
                shares = gradient[part, :, None] * hidden[part, None]
                of_weight.index_add_(0, rows[part].flatten(), shares.flatten(0, 1))
        return of_hidden, None if of_weight is None else of_weight.to(weight.dtype), None, None


def _parts(hidden: Tensor, rows: Tensor) -> list[slice]:
    size = max(SLICE_LOGITS[hidden.device.type] // (rows.shape[1] * hidden.shape[1]), 1)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]
