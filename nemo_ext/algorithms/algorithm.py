"""An algorithm says which columns it needs, annotates groups with its own, and turns columns into a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nemo_ext.algorithms.advantages import group_advantages
from nemo_ext.algorithms.batch import MiniBatch, TrainingItem
from nemo_ext.algorithms.distillation import sampled_kl, top_k_kl
from nemo_ext.algorithms.functions import AdvantageFunction, LossFunction, UsersLoss
from nemo_ext.algorithms.losses import (
    Objective,
    Targets,
    TokenLosses,
    clipped_loss,
    cross_entropy,
    loss_columns,
    outside_trust_region,
    with_importance_weights,
    with_penalties,
)
from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.config.teacher import Teacher
from nemo_ext.core.token_columns import (
    ADVANTAGES,
    LOSS_WEIGHTS,
    OLD_IS_SAMPLED,
    OLD_LOGPROBS,
    REFERENCE_LOGPROBS,
    SAMPLER_LOGPROBS,
    TURN_WEIGHTS,
)
from nemo_ext.core.trajectory import Trajectory, TrajectoryGroup
from nemo_ext.system.user_code import load_object


class Algorithm(ABC):
    """The driver calls `annotate` and `needs`, and each trainer rank calls `loss`."""

    def __init__(self, settings: AlgorithmSettings, max_new_tokens: int) -> None:
        self.settings, self._max_new_tokens = settings, max_new_tokens
        self.users_loss: UsersLoss | None = None
        if settings.loss:
            self.users_loss = UsersLoss(settings.loss, load_object(settings.loss, "loss", {}), settings.loss_options)

    @abstractmethod
    def advantages(self, group: TrajectoryGroup) -> list[np.ndarray]:
        """For each trajectory, one number or one for each target."""

    @abstractmethod
    def token_losses(self, logprobs: Tensor, entropy: Tensor, targets: Targets, objective: Objective) -> TokenLosses:
        """The algorithm's own term."""

    def needs(self, update: int) -> list[str]:
        """The columns that the trainer must compute for a step's update of this number, counted from 0.

        The first sees the step's starting weights, so it needs no pass for the old log-probs.
        """
        columns = [OLD_LOGPROBS] if update and self.settings.needs_old_logprobs else []
        return [*columns, REFERENCE_LOGPROBS] if self.settings.needs_reference else columns

    def assign_advantages(self, groups: Sequence[TrajectoryGroup]) -> None:
        """Stores each group's advantages on it, so that the update, saved rollouts and snapshots all see the same."""
        for group in groups:
            group.advantages = self.advantages(group)

    def annotate(self, groups: Sequence[TrajectoryGroup]) -> list[MiniBatch]:
        """One mini-batch for each update. Groups stay whole, so that their prompts stay shared."""
        shares = np.array_split(np.arange(len(groups)), min(self.settings.mini_batches, len(groups)))
        return [self._mini_batch({int(index): groups[index] for index in share}) for share in shares]

    def loss(
        self, logprobs: Tensor, entropy: Tensor, targets: Targets, objective: Objective = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A micro-batch's share of the loss, and per-token values to average into metrics."""
        losses, metrics = self.token_losses(logprobs, entropy, targets, objective)
        losses, penalties = with_penalties(losses, logprobs, entropy, targets, self.settings)
        return (targets[LOSS_WEIGHTS] * losses).sum(), metrics | penalties

    def _mini_batch(self, groups: dict[int, TrajectoryGroup]) -> MiniBatch:
        answers = sum(len(group.members()) for group in groups.values())
        tokens = sum(trajectory.target_count for group in groups.values() for trajectory in group.trajectories)
        items = []
        for index, group in groups.items():
            old_is_sampled = group.is_foreign or self.settings.old_logprobs == "sampler"
            weights = 1 / self._denominators(group, answers, tokens)
            for trajectory, advantage, weight in zip(group.trajectories, self.advantages(group), weights, strict=True):
                columns = _columns(trajectory, advantage, weight, old_is_sampled)
                items.append(TrainingItem(trajectory, index, columns))
        if self._trains_on_every_answer():
            return items
        # One stays even when none has a gradient, so that every step measures the sampler-trainer gap.
        return [item for item in items if item.columns[ADVANTAGES].any()] or items[:1]

    def _trains_on_every_answer(self) -> bool:
        """Or else only on those with an advantage."""
        settings = self.settings
        return bool(
            settings.kl_coef or settings.entropy_coef or (settings.loss and not settings.loss_skips_zero_advantages)
        )

    def _denominators(self, group: TrajectoryGroup, answers: int, tokens: int) -> np.ndarray:
        """What each trajectory's summed loss is divided by, in a mini-batch of so many answers and targets."""
        lengths = np.array([trajectory.target_count for trajectory in group.trajectories])
        if group.episodes:
            lengths = np.bincount(group.episodes, lengths)[group.episodes]
        if group.is_foreign or self.settings.loss_mean == "sequence":
            return answers * lengths
        if self.settings.loss_mean == "constant":
            return np.full(len(lengths), answers * self._max_new_tokens)
        return np.full(len(lengths), tokens)


class Supervised(Algorithm):
    """SFT: the likelihood of the data's own turns."""

    def advantages(self, group: TrajectoryGroup) -> list[np.ndarray]:
        """Every demonstration counts in full."""
        return [np.array(1.0)] * len(group.trajectories)

    def token_losses(self, logprobs: Tensor, entropy: Tensor, targets: Targets, objective: Objective) -> TokenLosses:
        """Cross-entropy, or the user's loss."""
        loss = self.users_loss or LossFunction("cross_entropy", cross_entropy, {})
        return loss(loss_columns(logprobs, entropy, targets))


class PolicyGradient(Algorithm):
    """GRPO, GSPO, SPO, distillation and their kin, which differ only in their settings."""

    def __init__(self, settings: AlgorithmSettings, max_new_tokens: int, teacher: Teacher) -> None:
        super().__init__(settings, max_new_tokens)
        self._teacher = teacher
        self._loss = self.users_loss or LossFunction(settings.name, clipped_loss, {"settings": settings})

    @cached_property
    def advantage_function(self) -> AdvantageFunction:
        """The user's, which only the driver imports, or else each reward against the others."""
        settings = self.settings
        if settings.advantage is None:
            return AdvantageFunction(settings.name, group_advantages, {"settings": settings})
        function = load_object(settings.advantage, "advantage", {})
        return AdvantageFunction(settings.advantage, function, settings.advantage_options, settings.averages_advantages)

    def advantages(self, group: TrajectoryGroup) -> list[np.ndarray]:
        """Those that came with the group, unless the recipe has a function. That is called only once for a group."""
        if self.settings.name == "distill":
            return [np.array(0.0)] * len(group.trajectories)
        return self.advantage_function(group) if group.advantages is None else group.advantages

    def token_losses(self, logprobs: Tensor, entropy: Tensor, targets: Targets, objective: Objective) -> TokenLosses:
        """The clipped objective or the user's loss, with the teacher's term and the correction for the sampler."""
        teacher, columns, taught = self._teacher, loss_columns(logprobs, entropy, targets), {}
        if teacher.path:
            taught["teacher_kl"] = sampled_kl(logprobs, targets)
        if teacher.path and not teacher.top_k:
            columns[ADVANTAGES] = columns[ADVANTAGES] - teacher.weight * taught["teacher_kl"]

        region = self._hold_to_the_trust_region(columns, targets)
        if objective and not self.users_loss:
            losses, is_clipped = objective(columns["logprobs"], columns[OLD_LOGPROBS], columns, self.settings)
            metrics = {"clip_fraction": is_clipped.float()}
        else:
            losses, metrics = self._loss(columns)
        losses, gaps = with_importance_weights(losses, logprobs, columns[OLD_LOGPROBS], targets, self.settings)

        if teacher.path and teacher.top_k:
            taught["teacher_top_k_kl"] = top_k_kl(targets)
            losses = losses + teacher.weight * taught["teacher_top_k_kl"]
        return losses, metrics | region | gaps | taught

    def _hold_to_the_trust_region(self, columns: dict[str, Tensor], targets: Targets) -> dict[str, Tensor]:
        """Takes the gradient from the log-probs that have left the trust region, and returns the metric.

        Masking their losses would not do: with GSPO, or a user's loss, one token's loss moves its whole answer.
        """
        logprobs, width = columns["logprobs"], self.settings.trust_region
        if width is None or width == "auto" or SAMPLER_LOGPROBS not in targets:
            return {}
        direction = columns[ADVANTAGES] if ADVANTAGES in self._loss.reads else None
        outside = outside_trust_region(logprobs, targets[SAMPLER_LOGPROBS], direction, width)
        columns["logprobs"] = torch.where(outside, logprobs.detach(), logprobs)
        return {"outside_trust_region": outside.float()}

    def _trains_on_every_answer(self) -> bool:
        return super()._trains_on_every_answer() or bool(self._teacher.path and self._teacher.weight)


def _columns(
    trajectory: Trajectory, advantage: np.ndarray, weight: float, old_is_sampled: bool
) -> dict[str, np.ndarray]:
    count = trajectory.target_count
    columns = dict(trajectory.columns)
    columns[ADVANTAGES] = np.broadcast_to(advantage, count)
    columns[LOSS_WEIGHTS] = np.broadcast_to(weight * columns.pop(TURN_WEIGHTS, 1.0), count)
    if old_is_sampled and SAMPLER_LOGPROBS in columns:
        columns[OLD_LOGPROBS] = columns[SAMPLER_LOGPROBS]
        columns[OLD_IS_SAMPLED] = np.broadcast_to(True, count)
    return columns
