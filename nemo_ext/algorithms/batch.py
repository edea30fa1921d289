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


type MiniBatch = list[TrainingItem]
