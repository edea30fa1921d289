"""The loss of one micro-batch. docs/algorithms.md gives the formulas."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_ext.config.schema import Algorithm

_MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite


@dataclass(frozen=True)
class Targets:
    """What the loss knows of each target token. Every tensor is [targets]."""

    trajectory: Tensor  # which answer of the micro-batch the token is in
    weight: Tensor
    advantage: Tensor
    old_logprobs: Tensor | None = None  # None: the weights have not changed since the rollout
    reference_logprobs: Tensor | None = None
    sampler_logprobs: Tensor | None = None


def compute_loss(logprobs: Tensor, targets: Targets, settings: Algorithm) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and per-token values to average into metrics."""
    losses, metrics = _clipped_policy_loss(logprobs, targets, settings) if settings.is_rl else (-logprobs, {})
    if targets.reference_logprobs is not None:
        log_ratio = _bounded(targets.reference_logprobs - logprobs)
        metrics["kl_penalty"] = log_ratio.expm1() - log_ratio
        losses = losses + settings.kl_coef * metrics["kl_penalty"]
    return (targets.weight * losses).sum(), metrics


def _clipped_policy_loss(logprobs: Tensor, targets: Targets, settings: Algorithm) -> tuple[Tensor, dict[str, Tensor]]:
    old = logprobs.detach() if targets.old_logprobs is None else targets.old_logprobs
    log_ratio = logprobs - old
    if settings.name == "gspo":
        lengths = _sum_by_answer(torch.ones_like(log_ratio), targets.trajectory)
        log_ratio = _sum_by_answer(log_ratio, targets.trajectory) / lengths
    ratio = _bounded(log_ratio).exp()
    plain, clipped = -targets.advantage * ratio, -targets.advantage * ratio.clamp(*settings.clip_range)
    losses = torch.maximum(plain, clipped)
    metrics = {"clip_fraction": (clipped > plain).float()}
    if targets.sampler_logprobs is not None:
        gap = _bounded(old - targets.sampler_logprobs)
        metrics |= {"token_mult_prob_error": gap.abs().exp(), "logprob_gap": gap.abs()}
        if settings.importance_sampling != "none":
            if settings.importance_sampling == "sequence":
                gap = _bounded(_sum_by_answer(gap, targets.trajectory))
            metrics["importance_weight"] = gap.exp().clamp(max=settings.importance_cap)
            losses = losses * metrics["importance_weight"]
    return losses, metrics


def _sum_by_answer(values: Tensor, trajectory: Tensor) -> Tensor:
    """For each token, the sum over its whole answer."""
    return torch.zeros_like(values).index_add(0, trajectory, values).index_select(0, trajectory)


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
