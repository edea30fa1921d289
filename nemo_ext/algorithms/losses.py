"""The loss of one micro-batch. docs/algorithms.md gives the formulas."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.core.token_columns import (
    ANSWER_INDEX,
    OLD_IS_SAMPLED,
    OLD_LOGPROBS,
    REFERENCE_LOGPROBS,
    SAMPLER_LOGPROBS,
)

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite


type Targets = Mapping[str, Tensor]  # a micro-batch's columns by name, each [targets]
type TokenLosses = tuple[Tensor, dict[str, Tensor]]  # each target's loss, and its values to average into metrics
# A fused kernel for `clipped_loss`, if there is one: it gives each loss, and whether it was clipped.
type Objective = Callable[[Tensor, Tensor, Targets, AlgorithmSettings], tuple[Tensor, Tensor]] | None


def clipped_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, answer_index: Tensor, settings: AlgorithmSettings
) -> TokenLosses:
    """The loss of GRPO, GSPO and their kin, written as a user's is."""
    losses, is_clipped = _clipped(
        _ratio(logprobs - old_logprobs, answer_index, settings), logprobs, advantages, settings
    )
    return losses, {"clip_fraction": is_clipped.float()}


def cross_entropy(logprobs: Tensor) -> Tensor:
    """SFT's loss, likewise."""
    return -logprobs


def answer_sum(values: Tensor, answer_index: Tensor) -> Tensor:
    """For each token, the sum over its whole answer."""
    return torch.zeros_like(values).index_add(0, answer_index, values).index_select(0, answer_index)


def answer_mean(values: Tensor, answer_index: Tensor) -> Tensor:
    """For each token, the mean over its whole answer."""
    return answer_sum(values, answer_index) / answer_sum(torch.ones_like(values), answer_index)


def with_penalties(
    losses: Tensor, logprobs: Tensor, entropy: Tensor, targets: Targets, settings: AlgorithmSettings
) -> TokenLosses:
    """Adds the recipe's KL and entropy terms to each token's loss."""
    metrics = {"approx_entropy": entropy}
    if REFERENCE_LOGPROBS in targets and settings.kl_coef:
        log_ratio = _bounded(targets[REFERENCE_LOGPROBS] - logprobs)
        penalty = log_ratio.expm1() - log_ratio
        metrics["kl_penalty"] = penalty if settings.kl_cap is None else penalty.clamp(max=settings.kl_cap)
        losses = losses + settings.kl_coef * metrics["kl_penalty"]
    if settings.entropy_coef:
        losses = losses - settings.entropy_coef * entropy
    return losses, metrics


def loss_columns(logprobs: Tensor, entropy: Tensor, targets: Targets) -> dict[str, Tensor]:
    """All that a loss may name. Until the step's first update has been made, the old log-probs are the present ones."""
    old = _or_else(targets.get(OLD_LOGPROBS), logprobs.detach())
    columns = {**targets, "logprobs": logprobs, "entropy": entropy, OLD_LOGPROBS: old}
    return columns | {SAMPLER_LOGPROBS: _or_else(targets.get(SAMPLER_LOGPROBS), old)}


def outside_trust_region(logprobs: Tensor, sampled: Tensor, direction: Tensor | None, width: float) -> Tensor:
    """Whether each token's probability has moved more than `width` from the sampler's, in `direction`'s sign.

    This is DPPO's mask. A token that has moved the other way stays, since its gradient leads back to the sampler.
    Without a direction, both ways count.
    """
    moved = logprobs.detach().exp() - sampled.exp()
    return (moved.abs() if direction is None else moved * direction.sign()) > width


def with_importance_weights(
    losses: Tensor, logprobs: Tensor, old: Tensor, targets: Targets, settings: AlgorithmSettings
) -> TokenLosses:
    """Measures how far the sampler is from the trainer, and corrects for that if the recipe says so."""
    metrics: dict[str, Tensor] = {}
    if (sampled := targets.get(SAMPLER_LOGPROBS)) is None:
        return losses, metrics

    trainers = old
    if OLD_IS_SAMPLED in targets:
        trainers = torch.where(targets[OLD_IS_SAMPLED], logprobs.detach(), old)
    distance = _bounded(trainers - _or_else(sampled, trainers)).abs()
    metrics |= {"token_mult_prob_error": distance.exp(), "logprob_gap": distance}
    if settings.importance_sampling != "none":
        gap = _bounded(old - _or_else(sampled, old))
        if settings.importance_sampling == "sequence":
            gap = _bounded(answer_sum(gap, targets[ANSWER_INDEX]))
        metrics["importance_weight"] = gap.exp().clamp(max=settings.importance_cap)
        losses = losses * metrics["importance_weight"]
    return losses, metrics


def _ratio(log_ratio: Tensor, answer_index: Tensor, settings: AlgorithmSettings) -> Tensor:
    if settings.ratio != "token":
        mean = answer_mean(log_ratio, answer_index)
        # GSPO-token has the answer's value and the token's gradient.
        log_ratio = mean if settings.ratio == "sequence" else mean.detach() + log_ratio - log_ratio.detach()
    return _bounded(log_ratio).exp()


def _clipped(ratio: Tensor, logprobs: Tensor, advantage: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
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


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
