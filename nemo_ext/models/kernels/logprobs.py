"""Log-probs and entropy from hidden states, over a vocabulary split across ranks.

Logits exist only for a slice of the vocabulary at a time, and the backward pass computes them again. Slicing the
vocabulary, not the tokens, means that each row of the weight's gradient is written once.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

SLICE_LOGITS = {"cpu": 2**21, "cuda": 2**27}
EXCLUDED = -1e30  # finite, so that a slice with no allowed id stays free of NaN
_SLICE_MULTIPLE = 256


@dataclass(frozen=True)
class Softmax:
    """Which distribution the head's rows stand for."""

    temperature: float
    excluded: Tensor  # ids outside the softmax, banned or padding, counted from this shard's first row
    first_id: int = 0
    group: dist.ProcessGroup | None = None  # the ranks that hold the other rows


@dataclass(frozen=True)
class Head:
    """One rank's part of the problem."""

    hidden: Tensor  # [tokens, width]
    weight: Tensor  # [rows, width]
    targets: Tensor  # [tokens]: rows of `weight`; out of range where another rank has the row
    is_excluded: Tensor  # [rows]
    temperature: float

    def slices(self) -> list[slice]:
        """Runs of this rank's vocabulary, sized to bound how many logits are held at once."""
        size = SLICE_LOGITS[self.hidden.device.type] // len(self.hidden) // _SLICE_MULTIPLE
        size = max(size, 1) * _SLICE_MULTIPLE
        return [slice(start, min(start + size, len(self.weight))) for start in range(0, len(self.weight), size)]


def head_of(hidden: Tensor, weight: Tensor, target_ids: Tensor, softmax: Softmax) -> Head:
    """For the rank that holds these rows of the vocabulary."""
    is_excluded = weight.new_zeros(len(weight), dtype=torch.bool).index_fill_(0, softmax.excluded, True)
    return Head(hidden, weight, target_ids - softmax.first_id, is_excluded, softmax.temperature)


class HeadKernels(Protocol):
    """The two computations over logits that each route supplies."""

    def statistics(self, head: Head) -> Tensor:
        """[4, parts of the vocabulary, tokens]: the largest logit m, the sums of e^(z - m) and of (z - m) e^(z - m)
        over the logits z, and the target's logit or 0."""

    def logit_gradients(self, head: Head, rows: slice, per_token: Tensor) -> Tensor:
        """[tokens, rows]. `per_token` is the log of the normaliser, the entropy, and the gradients of both outputs."""


class TorchHead:
    """The route on a CPU, and the reference for the Triton kernels."""

    def statistics(self, head: Head) -> Tensor:
        parts = []
        for rows in head.slices():
            logits, (places, is_here) = self.logits(head, rows), self._places(head, rows)
            largest, target = logits.amax(1), logits.gather(1, places)[:, 0] * is_here
            exponentials = logits.sub_(largest[:, None]).exp()
            parts.append(torch.stack([largest, exponentials.sum(1), exponentials.mul_(logits).sum(1), target]))
        return torch.stack(parts, dim=1)

    def logit_gradients(self, head: Head, rows: slice, per_token: Tensor) -> Tensor:
        normalizer, entropy, scale, entropy_scale = per_token[..., None]
        logprobs, (places, is_here) = self.logits(head, rows).sub_(normalizer), self._places(head, rows)
        factor = scale + entropy_scale * (logprobs + entropy) if entropy_scale.any() else scale
        return logprobs.exp_().mul_(-factor).scatter_add_(1, places, scale * is_here[:, None]).to(head.hidden.dtype)

    @staticmethod
    def logits(head: Head, rows: slice) -> Tensor:
        """In fp32, after the temperature."""
        logits = (head.hidden @ head.weight[rows].T).float()
        if head.temperature != 1:
            logits /= head.temperature
        return logits.index_fill_(1, head.is_excluded[rows].nonzero()[:, 0], EXCLUDED)

    @staticmethod
    def _places(head: Head, rows: slice) -> tuple[Tensor, Tensor]:
        places = head.targets.clamp(rows.start, rows.stop - 1)
        return (places - rows.start)[:, None], places == head.targets


def target_logprobs(
    hidden: Tensor, weight: Tensor, target_ids: Tensor, softmax: Softmax, kernels: HeadKernels | None = None
) -> tuple[Tensor, Tensor]:
    """Each target's log-prob, and the entropy there, in fp32.

    The gradient for `hidden` is this shard's part. The caller sums it over the group.
    """
    return _TargetLogprobs.apply(hidden.contiguous(), weight, target_ids, softmax, kernels or TorchHead())


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, target_ids: Tensor, softmax: Softmax, kernels: HeadKernels
    ) -> tuple[Tensor, Tensor]:
        head = head_of(hidden, weight, target_ids, softmax)
        stats = hidden.new_zeros(4, 0, dtype=torch.float32)
        if len(hidden):
            stats = _merged(kernels.statistics(head))
        if len(hidden) and softmax.group is not None and softmax.group.size() > 1:
            shards = [torch.empty_like(stats) for _ in range(softmax.group.size())]
            dist.all_gather(shards, stats, group=softmax.group)
            stats = _merged(torch.stack(shards, dim=1))
        largest, total, weighted, target = stats
        normalizer, entropy = largest + total.log(), total.log() - weighted / total
        ctx.save_for_backward(hidden, weight, head.targets, head.is_excluded, normalizer, entropy)
        ctx.temperature, ctx.kernels = softmax.temperature, kernels
        return target - normalizer, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden, weight, targets, is_excluded, normalizer, entropy = ctx.saved_tensors
        head = Head(hidden, weight, targets, is_excluded, ctx.temperature)
        per_token = torch.stack([normalizer, entropy, *(grad / ctx.temperature for grad in grads)])
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        new_like = torch.empty_like if len(hidden) else torch.zeros_like
        grad_weight = new_like(weight) if ctx.needs_input_grad[1] else None
        for rows in head.slices() if len(hidden) else ():
            grad_logits = ctx.kernels.logit_gradients(head, rows, per_token)
            if weight.dtype == torch.float32:
                grad_hidden.addmm_(grad_logits, weight[rows])
            else:
                grad_hidden += grad_logits @ weight[rows]
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[rows])
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None


def _merged(stats: Tensor) -> Tensor:
    """The statistics of the parts' union."""
    largest, total, weighted, target = stats
    shift = largest - largest.amax(0)
    factor = shift.exp()
    weighted = (factor * weighted + factor * total * shift).sum(0)
    return torch.stack([largest.amax(0), (factor * total).sum(0), weighted, target.sum(0)])
