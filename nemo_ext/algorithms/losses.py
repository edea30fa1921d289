"""The loss of one micro-batch. docs/algorithms.md gives the formulas."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_ext.config.algorithm import Algorithm

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite


@dataclass(frozen=True)
class Targets:
    """What the loss knows of each target token. Every tensor is [targets]."""

    trajectory: Tensor  # which answer of the micro-batch the token is in
    weight: Tensor
    advantage: Tensor
    old_logprobs: Tensor | None = None  # None: the weights have not changed since the rollout
    reference_logprobs: Tensor | None = None
    sampler_logprobs: Tensor | None = None
    old_is_sampled: Tensor | None = None  # where the old log-probs are the sampler's own


type Objective = Callable[[Tensor, Tensor, Targets, Algorithm], tuple[Tensor, Tensor]]


def clipped_objective(logprobs: Tensor, old: Tensor, targets: Targets, settings: Algorithm) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was clipped."""
    return _clipped(_ratio(logprobs - old, targets, settings), logprobs, targets.advantage, settings)


def compute_loss(
    logprobs: Tensor, entropy: Tensor, targets: Targets, settings: Algorithm, objective: Objective = clipped_objective
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and per-token values to average into metrics."""
    losses, metrics = _policy_loss(logprobs, targets, settings, objective) if settings.is_rl else (-logprobs, {})
    if targets.reference_logprobs is not None:
        log_ratio = _bounded(targets.reference_logprobs - logprobs)
        penalty = log_ratio.expm1() - log_ratio
        metrics["kl_penalty"] = penalty if settings.kl_cap is None else penalty.clamp(max=settings.kl_cap)
        losses = losses + settings.kl_coef * metrics["kl_penalty"]
    if settings.entropy_coef:
        losses = losses - settings.entropy_coef * entropy
    return (targets.weight * losses).sum(), metrics | {"approx_entropy": entropy}


def _policy_loss(
    logprobs: Tensor, targets: Targets, settings: Algorithm, objective: Objective
) -> tuple[Tensor, dict[str, Tensor]]:
    old = _or_else(targets.old_logprobs, logprobs.detach())
    losses, is_clipped = objective(logprobs, old, targets, settings)
    metrics = {"clip_fraction": is_clipped.float()}
    if targets.sampler_logprobs is not None:
        trainers = (
            old if targets.old_is_sampled is None else torch.where(targets.old_is_sampled, logprobs.detach(), old)
        )
        distance = _bounded(trainers - _or_else(targets.sampler_logprobs, trainers)).abs()
        metrics |= {"token_mult_prob_error": distance.exp(), "logprob_gap": distance}
        if settings.importance_sampling != "none":
            gap = _bounded(old - _or_else(targets.sampler_logprobs, old))
            if settings.importance_sampling == "sequence":
                gap = _bounded(_sum_by_answer(gap, targets.trajectory))
            metrics["importance_weight"] = gap.exp().clamp(max=settings.importance_cap)
            losses = losses * metrics["importance_weight"]
    return losses, metrics


def _ratio(log_ratio: Tensor, targets: Targets, settings: Algorithm) -> Tensor:
    if settings.ratio != "token":
        lengths = _sum_by_answer(torch.ones_like(log_ratio), targets.trajectory)
        mean = _sum_by_answer(log_ratio, targets.trajectory) / lengths
        # GSPO-token has the answer's value and the token's gradient.
        log_ratio = mean if settings.ratio == "sequence" else mean.detach() + log_ratio - log_ratio.detach()
    return _bounded(log_ratio).exp()


def _clipped(ratio: Tensor, logprobs: Tensor, advantage: Tensor, settings: Algorithm) -> tuple[Tensor, Tensor]:
    bounded = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    if settings.clip == "weight":
        return -advantage * bounded.detach() * logprobs, bounded != ratio
    plain = -advantage * ratio
    losses = torch.maximum(plain, -advantage * bounded)
    if settings.dual_clip is not None:
        losses = torch.where(advantage < 0, torch.minimum(losses, -advantage * settings.dual_clip), losses)
    return losses, losses != plain


def _or_else(known: Tensor | None, otherwise: Tensor) -> Tensor:
    """NaN marks a token whose log-prob nobody recorded."""
    return otherwise if known is None else torch.where(known.isnan(), otherwise, known)


def _sum_by_answer(values: Tensor, trajectory: Tensor) -> Tensor:
    """For each token, the sum over its whole answer."""
    return torch.zeros_like(values).index_add(0, trajectory, values).index_select(0, trajectory)


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
