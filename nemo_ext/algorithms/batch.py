"""Turns a step's groups into the mini-batches of its optimizer updates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_ext.algorithms.advantages import group_advantages
from nemo_ext.config.algorithm import Algorithm
from nemo_ext.config.schema import Recipe
from nemo_ext.trajectory import Trajectory, TrajectoryGroup


@dataclass
class TrainingItem:
    trajectory: Trajectory
    group: int
    advantage: float
    # Each target's share of its mini-batch's loss. With it, any split into micro-batches or ranks is a plain sum.
    token_weight: float
    old_logprobs: np.ndarray | None = None
    reference_logprobs: np.ndarray | None = None

    @property
    def old_is_sampled(self) -> bool:
        """Whether the old log-probs are the sampler's, so that they say nothing about the trainer."""
        return self.old_logprobs is not None and self.old_logprobs is self.trajectory.sampler_logprobs


def mini_batches(groups: Sequence[TrajectoryGroup], recipe: Recipe) -> list[list[TrainingItem]]:
    """Groups stay whole, so that their prompts stay shared."""
    shares = np.array_split(np.arange(len(groups)), min(recipe.algorithm.mini_batches, len(groups)))
    return [_mini_batch({int(index): groups[index] for index in share}, recipe) for share in shares]


def _mini_batch(groups: dict[int, TrajectoryGroup], recipe: Recipe) -> list[TrainingItem]:
    settings = recipe.algorithm
    answers = sum(len(set(group.episodes or group.trajectories)) for group in groups.values())
    tokens = sum(trajectory.target_count for group in groups.values() for trajectory in group.trajectories)
    items = []
    for index, group in groups.items():
        lengths = np.array([trajectory.target_count for trajectory in group.trajectories])
        if group.episodes:
            denominators = answers * np.bincount(group.episodes, lengths)[group.episodes]
        elif settings.loss_mean == "sequence":
            denominators = answers * lengths
        else:
            constant = answers * recipe.rollout.max_new_tokens
            denominators = np.full(len(lengths), constant if settings.loss_mean == "constant" else tokens)
        rows = zip(group.trajectories, advantages_of(group, settings), denominators, strict=True)
        for trajectory, advantage, denominator in rows:
            old = trajectory.sampler_logprobs if group.episodes else None
            items.append(TrainingItem(trajectory, index, float(advantage), float(1 / denominator), old))
    if settings.kl_coef or settings.entropy_coef:
        return items
    # One stays even when none has a gradient, so that every step measures the sampler-trainer gap.
    return [item for item in items if item.advantage] or items[:1]


def advantages_of(group: TrajectoryGroup, settings: Algorithm) -> np.ndarray:
    if group.advantages is not None:
        return np.array(group.advantages)
    return group_advantages(group.rewards, settings) if settings.is_rl else np.ones(len(group.trajectories))
