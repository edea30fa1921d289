"""What the loop asks of a source of trajectories."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from nemo_ext.data.dataset import Dataset, Example
from nemo_ext.trajectory import TrajectoryGroup

type Metrics = dict[str, float]


class Experience(ABC):
    """If `collect` raises a UserError, `state_dict` is still that of the step before."""

    rows_drawn = 0  # for the steps so far; only a source that may draw more than a batch for a step counts them

    @abstractmethod
    def collect(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        """The step's groups. What there is to say about them is added to `metrics`."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """For the checkpoint: JSON values and numpy arrays."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def validate(self, examples: Sequence[Example]) -> Metrics:
        return {}

    def refit(self, version: int) -> None:  # noqa: B027 - only sources that sample have anything to do
        """Catch up with the trainer's weights."""

    def await_generation(self) -> None:  # noqa: B027
        """Wait for a batch that is being generated ahead."""

    def abandon(self) -> None:  # noqa: B027
        """Stop generating ahead, since the workers are about to end."""

    def hand_back(self) -> None:  # noqa: B027
        """Give the trainer any GPUs that it lent."""


def batch_metrics(groups: Sequence[TrajectoryGroup], dataset: Dataset | None = None) -> Metrics:
    metrics: Metrics = {"train/tokens": sum(len(trajectory) for group in groups for trajectory in group.trajectories)}
    if rewards := [reward for group in groups for reward in group.rewards]:
        metrics["train/reward"] = float(np.mean(rewards))
    if dataset is not None:
        metrics |= {"data/set_aside": len(dataset.set_aside), "data/skipped": len(dataset.skipped)}
    return metrics


def by_source(name: str, examples: Sequence[Example], values: Sequence[np.ndarray]) -> Metrics:
    pooled = defaultdict(list)
    for example, row in zip(examples, values, strict=True):
        pooled[name].append(row)
        pooled[f"{name}/{example.sample.source}"].append(row)
    return {key: float(np.concatenate(rows).mean()) for key, rows in pooled.items()}
