"""The types of a mini-batch, which is the training data for one optimizer update."""

from dataclasses import dataclass

import numpy as np

from nemo_ext.core.trajectory import Trajectory


@dataclass
class TrainingItem:
    """One trajectory in a mini-batch, with the per-token columns that its loss reads, such as its advantages."""

    trajectory: Trajectory
    group: int  # the index of its group in the step; the items of one group share their prompt
    columns: dict[str, np.ndarray]

    def __reduce__(self) -> tuple:
        """Pickles a column that is one broadcast value, as the advantages usually are, as just that value."""
        columns = {name: each[:1].copy() if each.strides == (0,) else each for name, each in self.columns.items()}
        return _unpickled, (
            self.trajectory,
            self.group,
            columns,
            {name: each.shape for name, each in self.columns.items()},
        )


def _unpickled(
    trajectory: Trajectory, group: int, columns: dict[str, np.ndarray], shapes: dict[str, tuple[int, ...]]
) -> TrainingItem:
    whole = {
        name: each if each.shape == shapes[name] else np.broadcast_to(each, shapes[name])
        for name, each in columns.items()
    }
    return TrainingItem(trajectory, group, whole)


type MiniBatch = list[TrainingItem]
