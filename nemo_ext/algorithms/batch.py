"""What an optimizer update is made of."""

from dataclasses import dataclass

import numpy as np

from nemo_ext.core.trajectory import Trajectory


@dataclass
class TrainingItem:
    """A trajectory, with the per-token columns that its loss reads."""

    trajectory: Trajectory
    group: int  # items of one group share their prompt
    columns: dict[str, np.ndarray]


type MiniBatch = list[TrainingItem]
