"""Published losses, and an advantage, as a researcher would write them: `algorithm.loss=nemo_ext.examples:sapo`."""

import numpy as np
import torch
from torch import Tensor

from nemo_ext import answer_mean, answer_sum


def sapo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, tau_positive: float = 1.0, tau_negative: float = 1.05
) -> tuple[Tensor, dict[str, Tensor]]:
    """Soft Adaptive Policy Optimization (arXiv:2511.20347): a smooth gate in place of the clip."""
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    opening = torch.sigmoid(tau * ((logprobs - old_logprobs).exp() - 1))
    return -4 / tau * opening * advantages, {"gate": 4 * opening * (1 - opening)}


def gmpo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, answer_index: Tensor, clip: float = 0.4) -> Tensor:
    """Geometric-Mean Policy Optimization (arXiv:2507.20673): each token's log-ratio is clipped, and then averaged."""
    sign = advantages.sign()
    log_ratio = sign * (sign * (logprobs - old_logprobs)).clamp(max=clip)
    return -answer_mean(log_ratio, answer_index).exp() * advantages


def topr(logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, answer_index: Tensor) -> Tensor:
    """Tapered Off-Policy REINFORCE (arXiv:2503.14286): a bad answer counts less as it becomes unlikely."""
    ratio = answer_sum(logprobs.detach() - sampler_logprobs, answer_index).clamp(max=0).exp()
    return -torch.where(advantages > 0, 1.0, ratio) * advantages * logprobs


def discounted_by_turn(
    rewards: np.ndarray, turns: list[np.ndarray], discount: float = 0.9, normalize: bool = False
) -> list[np.ndarray]:
    """An advantage: the reward less the group's mean, and less again for each turn before the last.

    `normalize` divides by the group's deviation, as GRPO does, so that a rare success counts for more.
    """
    centred = rewards - rewards.mean()
    if normalize and np.ptp(rewards):
        centred /= rewards.std(ddof=1)
    return [advantage * discount ** (own.max() - own) for advantage, own in zip(centred, turns, strict=True)]
