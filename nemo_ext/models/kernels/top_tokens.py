"""For distillation: a teacher's likeliest tokens, and a student's log-probs of those. Neither holds all logits."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.models.kernels.logprobs import EXCLUDED, Head, Softmax, TorchHead, head_of

_NEGLIGIBLE = 80  # a difference of logits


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


def picked_logprobs(hidden: Tensor, weight: Tensor, ids: Tensor, softmax: Softmax) -> Tensor:
    """fp32 [tokens, picks + 1]: those of the ids, and then that of all other tokens together.

    As with `target_logprobs`, the caller sums `hidden`'s gradient.
    """
    return _PickedLogits.apply(hidden, weight, ids, softmax).log_softmax(1)


class _PickedLogits(torch.autograd.Function):
    """The picks' logits, and the log-sum-exp of the rest.

    Taken as one less the picks, the rest would have large gradients that must cancel, and in bf16 do not.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, softmax: Softmax) -> Tensor:
        head = head_of(hidden, weight, ids, softmax)
        picked = torch.zeros_like(ids, dtype=torch.float32)
        rest = torch.full((len(hidden),), EXCLUDED, device=hidden.device)
        for rows in head.slices() if len(hidden) else ():
            logits, places = _with_a_spare_column(head, rows)
            picked += logits.gather(1, places)
            rest = torch.logaddexp(rest, logits.scatter_(1, places, EXCLUDED)[:, :-1].logsumexp(1))
        if len(hidden) and softmax.group is not None and softmax.group.size() > 1:
            dist.all_reduce(picked, group=softmax.group)
            rest = torch.stack(_gathered(rest, softmax.group)).logsumexp(0)
        rest = rest.clamp(min=picked.amax(1) - _NEGLIGIBLE)  # there may be no other token at all
        ctx.save_for_backward(hidden, weight, head.targets, head.is_excluded, rest)
        ctx.temperature = softmax.temperature
        return torch.cat([picked, rest[:, None]], dim=1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, ids, is_excluded, rest = ctx.saved_tensors
        head, gradient = Head(hidden, weight, ids, is_excluded, ctx.temperature), grads[0] / ctx.temperature
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for rows in head.slices() if len(hidden) else ():
            logits, places = _with_a_spare_column(head, rows)
            shares = logits.scatter_(1, places, EXCLUDED).sub_(rest[:, None]).exp_().mul_(gradient[:, -1:])
            of_logits = shares.scatter_(1, places, gradient[:, :-1])[:, :-1].to(hidden.dtype)
            of_hidden += of_logits @ weight[rows]
            if of_weight is not None:
                torch.mm(of_logits.T, hidden, out=of_weight[rows])
        return of_hidden.to(hidden.dtype), of_weight, None, None


def _with_a_spare_column(head: Head, rows: slice) -> tuple[Tensor, Tensor]:
    """A slice's logits, and each pick's place among them. Picks that are elsewhere go to a last column of zeros."""
    places, spare = head.targets - rows.start, rows.stop - rows.start
    return F.pad(TorchHead.logits(head, rows), (0, 1)), places.where((places >= 0) & (places < spare), spare)
