"""Log-probs and entropy from hidden states, a chunk of tokens at a time, over a vocabulary split across ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
_EXCLUDED = -1e30  # finite, so that a shard with no allowed id stays free of NaN


@dataclass(frozen=True)
class Softmax:
    """Which distribution the head's rows stand for."""

    temperature: float
    excluded: Tensor  # ids outside the softmax, banned or padding, counted from this shard's first row
    first_id: int = 0
    group: dist.ProcessGroup | None = None  # the ranks that hold the other rows


def target_logprobs(hidden: Tensor, weight: Tensor, target_ids: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """Each target's log-prob, and the entropy there, in fp32.

    The gradient for `hidden` is this shard's part. The caller sums it over the group.
    """
    return _TargetLogprobs.apply(hidden, weight, target_ids, softmax)


def _logit_chunks(hidden: Tensor, weight: Tensor, softmax: Softmax) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, _CHUNK_LOGITS[hidden.device.type] // len(weight))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = (hidden[rows] @ weight.T).float()
        if softmax.temperature != 1:
            logits /= softmax.temperature
        yield rows, logits.index_fill_(1, softmax.excluded, _EXCLUDED)


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, target_ids: Tensor, softmax: Softmax
    ) -> tuple[Tensor, Tensor]:
        local_ids = target_ids - softmax.first_id
        is_local = (local_ids >= 0) & (local_ids < len(weight))
        local_ids = local_ids.clamp(0, len(weight) - 1)[:, None]
        # For each token: the largest logit, and relative to it the sum of exp, the sum of exp x logit, the target.
        stats = hidden.new_empty(4, len(hidden), dtype=torch.float32)
        for rows, logits in _logit_chunks(hidden, weight, softmax):
            stats[0, rows] = logits.amax(1)
            stats[3, rows] = logits.gather(1, local_ids[rows])[:, 0] * is_local[rows]
            exponentials = logits.sub_(stats[0, rows, None]).exp()
            stats[1, rows] = exponentials.sum(1)
            stats[2, rows] = exponentials.mul_(logits).sum(1)
        shards = [stats]
        if softmax.group is not None and softmax.group.size() > 1 and len(hidden):
            shards = [torch.empty_like(stats) for _ in range(softmax.group.size())]
            dist.all_gather(shards, stats, group=softmax.group)
        largest, total, weighted, target = torch.stack(shards, dim=1)
        normalizer = torch.logsumexp(largest + total.log(), dim=0)
        shift = largest - normalizer
        entropy = -(shift.exp() * weighted + shift.exp() * total * shift).sum(0)
        ctx.save_for_backward(hidden, weight, local_ids, is_local, normalizer, entropy)
        ctx.softmax = softmax
        return target.sum(0) - normalizer, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, local_ids, is_local, normalizer, entropy = ctx.saved_tensors
        scale, entropy_scale = ((grad / ctx.softmax.temperature)[:, None] for grad in grads)
        has_entropy_term = bool(entropy_scale.any())
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for rows, logits in _logit_chunks(hidden, weight, ctx.softmax):
            logprobs, factor = logits.sub_(normalizer[rows, None]), scale[rows]
            if has_entropy_term:
                factor = factor + entropy_scale[rows] * (logprobs + entropy[rows, None])
            grad_logits = logprobs.exp_().mul_(-factor)
            grad_logits.scatter_add_(1, local_ids[rows], scale[rows] * is_local[rows, None])
            grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden[rows] = grad_logits @ weight
            grad_weight += grad_logits.T @ hidden[rows]
        return grad_hidden, grad_weight.to(weight.dtype), None, None
