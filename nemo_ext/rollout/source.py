"""What the loop asks of a source of groups."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

import numpy as np

from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import Example
from nemo_ext.rollout.episode_runner import ScoredGroup
from nemo_ext.trainer.trainer import Trainer

type Metrics = dict[str, float]


class Origin(Enum):
    """Where a batch's trajectories come from, which decides what a step checks about them."""

    DATASET = auto()  # conversations or preference pairs, with no log-probs
    SAMPLED = auto()  # answers that this run's engines sampled
    RECORDED = auto()  # answers from another program, or from saved rollouts


@dataclass
class Batch:
    """The groups that one step trains on, and the metrics of how they were obtained."""

    groups: list[TrajectoryGroup]
    metrics: Metrics
    origin: Origin
    scored: Sequence[ScoredGroup] = ()  # for a buffer's batch: the prompt and the episodes behind each group
    probes: Sequence[TrajectoryGroup] = ()  # fresh answers that only serve to measure the gap to the trainer


class Source(ABC):
    """It works within an `async with` block. If `take` raises a UserError, no row of that step counts as used."""

    rows_drawn = 0  # for the steps so far, with those set aside on the way; `run.epochs` counts them

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    @abstractmethod
    async def take(self, step: int) -> Batch:
        """Waits for the step's groups."""

    def learn_from(self, batch: Batch, trainer: Trainer) -> None:  # noqa: B027
        """Shows the source its own batch once more, before the update and with the trainer at hand.

        A source that keeps a baseline for each prompt, as SPO's does, updates it here and sets the groups' advantages.
        """

    async def validate(self, examples: Sequence[Example]) -> Metrics:
        """How the present weights do on held-out rows."""
        return {}

    @abstractmethod
    async def state_dict(self) -> dict[str, Any] | None:
        """For the checkpoint: JSON values and numpy arrays."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It is called before the `async with` block."""


def batch_metrics(groups: Sequence[TrajectoryGroup], dataset: Dataset | None = None) -> Metrics:
    """Those that every source reports."""
    metrics: Metrics = {"train/tokens": sum(len(trajectory) for group in groups for trajectory in group.trajectories)}
    if rewards := [reward for group in groups for reward in _rewards_of(group)]:
        metrics["train/reward"] = float(np.mean(rewards))
    metrics |= sampled_entropy(groups)
    if dataset is not None:
        metrics |= {"data/set_aside": len(dataset.set_aside), "data/skipped": len(dataset.skipped)}
    return metrics


def sampled_entropy(groups: Sequence[TrajectoryGroup]) -> Metrics:
    """The sampler's entropy, estimated as the mean of -log p over all sampled tokens, if their log-probs are known.

    The trainer's own figure would not do. The trainer skips answers without an advantage, and those are just the ones
    on which the policy has become sure.
    """
    recorded = [each.sampler_logprobs for group in groups for each in group.trajectories]
    logprobs = np.concatenate([np.empty(0), *(each for each in recorded if each is not None)])
    return {} if np.isnan(logprobs).all() else {"train/approx_entropy": -float(np.nanmean(logprobs))}


def _rewards_of(group: TrajectoryGroup) -> list[float]:
    """An agent's episode counts once, however it has branched."""
    if group.episodes and not group.is_foreign:
        return [group.rewards[places[0]] for places in group.members()]
    return group.rewards


def by_source(name: str, examples: Sequence[Example], values: Sequence[np.ndarray]) -> Metrics:
    """The mean of all the values, and of each data source's."""
    pooled = defaultdict(list)
    for example, row in zip(examples, values, strict=True):
        pooled[name].append(row)
        pooled[f"{name}/{example.sample.source}"].append(row)
    return {key: float(np.concatenate(rows).mean()) for key, rows in pooled.items()}
