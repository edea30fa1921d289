"""Turns a step's groups into the mini-batches of its optimizer updates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_ext.algorithms.advantages import group_advantages
from nemo_ext.config.schema import Algorithm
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


def mini_batches(groups: Sequence[TrajectoryGroup], settings: Algorithm) -> list[list[TrainingItem]]:
    """Groups stay whole, so that their prompts stay shared."""
    shares = np.array_split(np.arange(len(groups)), settings.mini_batches)
    return [_mini_batch({int(index): groups[index] for index in share}, settings) for share in shares]


def _mini_batch(groups: dict[int, TrajectoryGroup], settings: Algorithm) -> list[TrainingItem]:
    lengths = [trajectory.target_count for group in groups.values() for trajectory in group.trajectories]
    answers, tokens = len(lengths), sum(lengths)
    items = []
    for index, group in groups.items():
        advantages = group_advantages(group.rewards, settings) if settings.is_rl else np.ones(len(group.trajectories))
        for trajectory, advantage in zip(group.trajectories, advantages, strict=True):
            denominator = answers * trajectory.target_count if settings.answers_count_equally else tokens
            items.append(TrainingItem(trajectory, index, float(advantage), 1 / denominator))
    if settings.kl_coef:
        return items
    # One stays even when none has a gradient, so that every step measures the sampler-trainer gap.
    return [item for item in items if item.advantage] or items[:1]
