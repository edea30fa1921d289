"""Examples of custom loss and advantage functions, written as a user would write them.

A recipe selects one by its import path, for example `algorithm.loss=nemo_ext.examples:sapo`.
"""

import numpy as np
import torch
from torch import Tensor

from nemo_ext import answer_mean, answer_sum


def sapo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, tau_positive: float = 1.0, tau_negative: float = 1.05
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns each token's loss for SAPO, Soft Adaptive Policy Optimization (arXiv:2511.20347), and a `gate` metric.

    SAPO replaces PPO's clip with a sigmoid of the policy ratio, so the gradient fades smoothly as the ratio moves away
    from 1. A larger tau makes it fade faster. `gate` is the factor on the gradient, from 0 to 1.
    """
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    opening = torch.sigmoid(tau * ((logprobs - old_logprobs).exp() - 1))
    return -4 / tau * opening * advantages, {"gate": 4 * opening * (1 - opening)}


def gmpo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, answer_index: Tensor, clip: float = 0.4) -> Tensor:
    """Returns each token's loss for GMPO, Geometric-Mean Policy Optimization (arXiv:2507.20673).

    Each token's log-ratio is clipped in the direction of its advantage. The geometric mean of an answer's ratios then
    weights the advantage.
    """
    sign = advantages.sign()
    log_ratio = sign * (sign * (logprobs - old_logprobs)).clamp(max=clip)
    return -answer_mean(log_ratio, answer_index).exp() * advantages


def topr(logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, answer_index: Tensor) -> Tensor:
    """Returns each token's loss for TOPR, Tapered Off-Policy REINFORCE (arXiv:2503.14286).

    An answer with a positive advantage has full weight. Any other is weighted by its probability under the policy over
    that under the sampler, at most 1, so a bad answer counts less as it becomes unlikely.
    """
    ratio = answer_sum(logprobs.detach() - sampler_logprobs, answer_index).clamp(max=0).exp()
    return -torch.where(advantages > 0, 1.0, ratio) * advantages * logprobs


def discounted_by_turn(
    rewards: np.ndarray, turns: list[np.ndarray], discount: float = 0.9, normalize: bool = False
) -> list[np.ndarray]:
    """Returns per-token advantages: each answer's reward minus the group's mean, discounted for earlier turns.

    A token's advantage is multiplied by `discount` once for each later turn in its answer. `normalize` divides by the
    standard deviation of the group's rewards, as GRPO does, so that a rare success counts for more.
    """
    centred = rewards - rewards.mean()
    if normalize and np.ptp(rewards):
        centred /= rewards.std(ddof=1)
    return [advantage * discount ** (own.max() - own) for advantage, own in zip(centred, turns, strict=True)]
