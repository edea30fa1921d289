"""An algorithm says which columns it needs, annotates groups with its own, and turns columns into a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from nemo_ext.algorithms.advantages import group_advantages
from nemo_ext.algorithms.batch import MiniBatch, TrainingItem
from nemo_ext.algorithms.losses import Objective, Targets, TokenLosses, clipped_objective, policy_loss, with_penalties
from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.token_columns import (
    ADVANTAGES,
    LOSS_WEIGHTS,
    OLD_IS_SAMPLED,
    OLD_LOGPROBS,
    REFERENCE_LOGPROBS,
    SAMPLER_LOGPROBS,
)
from nemo_ext.trajectory import Trajectory, TrajectoryGroup


class Algorithm(ABC):
    """The driver calls `annotate` and `needs`, and each trainer rank calls `loss`."""

    def __init__(self, settings: AlgorithmSettings, max_new_tokens: int) -> None:
        self.settings, self._max_new_tokens = settings, max_new_tokens

    @abstractmethod
    def advantages(self, group: TrajectoryGroup) -> np.ndarray:
        """One for each trajectory."""

    @abstractmethod
    def token_losses(self, logprobs: Tensor, targets: Targets, objective: Objective) -> TokenLosses:
        """The algorithm's own term."""

    def needs(self, update: int) -> list[str]:
        """The columns that the trainer must compute for a step's update of this number, counted from 0."""
        return [REFERENCE_LOGPROBS] if self.settings.kl_coef else []

    def annotate(self, groups: Sequence[TrajectoryGroup]) -> list[MiniBatch]:
        """One mini-batch for each update. Groups stay whole, so that their prompts stay shared."""
        shares = np.array_split(np.arange(len(groups)), min(self.settings.mini_batches, len(groups)))
        return [self._mini_batch({int(index): groups[index] for index in share}) for share in shares]

    def loss(
        self, logprobs: Tensor, entropy: Tensor, targets: Targets, objective: Objective = clipped_objective
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A micro-batch's share of the loss, and per-token values to average into metrics."""
        losses, metrics = self.token_losses(logprobs, targets, objective)
        losses, penalties = with_penalties(losses, logprobs, entropy, targets, self.settings)
        return (targets[LOSS_WEIGHTS] * losses).sum(), metrics | penalties

    def _mini_batch(self, groups: dict[int, TrajectoryGroup]) -> MiniBatch:
        answers = sum(len(set(group.episodes or group.trajectories)) for group in groups.values())
        tokens = sum(trajectory.target_count for group in groups.values() for trajectory in group.trajectories)
        items = []
        for index, group in groups.items():
            old_is_sampled = bool(group.episodes) or self.settings.old_logprobs == "sampler"
            weights = 1 / self._denominators(group, answers, tokens)
            for trajectory, advantage, weight in zip(group.trajectories, self.advantages(group), weights, strict=True):
                columns = _columns(trajectory, advantage, weight, old_is_sampled)
                items.append(TrainingItem(trajectory, index, columns))
        if self.settings.kl_coef or self.settings.entropy_coef:
            return items
        # One stays even when none has a gradient, so that every step measures the sampler-trainer gap.
        return [item for item in items if item.columns[ADVANTAGES].any()] or items[:1]

    def _denominators(self, group: TrajectoryGroup, answers: int, tokens: int) -> np.ndarray:
        """What each trajectory's summed loss is divided by, in a mini-batch of so many answers and targets."""
        lengths = np.array([trajectory.target_count for trajectory in group.trajectories])
        if group.episodes:
            return answers * np.bincount(group.episodes, lengths)[group.episodes]
        if self.settings.loss_mean == "sequence":
            return answers * lengths
        if self.settings.loss_mean == "constant":
            return np.full(len(lengths), answers * self._max_new_tokens)
        return np.full(len(lengths), tokens)


class Supervised(Algorithm):
    """SFT: the likelihood of the data's own turns."""

    def advantages(self, group: TrajectoryGroup) -> np.ndarray:
        """Every demonstration counts in full."""
        return np.ones(len(group.trajectories))

    def token_losses(self, logprobs: Tensor, targets: Targets, objective: Objective) -> TokenLosses:
        """Cross-entropy."""
        return -logprobs, {}


class PolicyGradient(Algorithm):
    """GRPO, GSPO, SPO and their kin, which differ only in their settings."""

    def advantages(self, group: TrajectoryGroup) -> np.ndarray:
        """Those that came with the group, or else each reward against the others."""
        if group.advantages is not None:
            return np.array(group.advantages)
        return group_advantages(group.rewards, self.settings)

    def token_losses(self, logprobs: Tensor, targets: Targets, objective: Objective) -> TokenLosses:
        """The clipped objective."""
        return policy_loss(logprobs, targets, self.settings, objective)

    def needs(self, update: int) -> list[str]:
        """The first update sees the step's starting weights, so it needs no pass for the old log-probs."""
        if update == 0:
            return super().needs(update)
        return [OLD_LOGPROBS, *super().needs(update)]


def algorithm_for(settings: AlgorithmSettings, max_new_tokens: int) -> Algorithm:
    """The one that the recipe names."""
    kind = PolicyGradient if settings.is_rl else Supervised
    return kind(settings, max_new_tokens)


def _columns(trajectory: Trajectory, advantage: float, weight: float, old_is_sampled: bool) -> dict[str, np.ndarray]:
    count = trajectory.target_count
    columns = dict(trajectory.columns)
    columns[ADVANTAGES] = np.broadcast_to(advantage, count)
    columns[LOSS_WEIGHTS] = np.broadcast_to(weight, count)
    if old_is_sampled and SAMPLER_LOGPROBS in columns:
        columns[OLD_LOGPROBS] = columns[SAMPLER_LOGPROBS]
        columns[OLD_IS_SAMPLED] = np.broadcast_to(True, count)
    return columns
