"""DPO. A group is a pair: the chosen conversation, and then the rejected one."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.algorithms.algorithm import Algorithm
from nemo_ext.algorithms.batch import MiniBatch, TrainingItem
from nemo_ext.algorithms.losses import Objective, Targets, TokenLosses
from nemo_ext.core.token_columns import ADVANTAGES, LOSS_WEIGHTS, REFERENCE_LOGPROBS
from nemo_ext.core.trajectory import TrajectoryGroup

_PAIR_INDEX = "pair_index"
_SFT_WEIGHTS = "sft_weights"  # in proportion to the loss weights
_METRIC_WEIGHTS = "metric_weights"  # turn a mean over targets into one over pairs


class Preferences(Algorithm):
    """Both of a pair must be in one micro-batch, which the planner sees to."""

    def advantages(self, group: TrajectoryGroup) -> list[np.ndarray]:
        """Each one's sign in the pair's margin."""
        return [np.array(1.0), np.array(-1.0)]

    def token_losses(self, logprobs: Tensor, entropy: Tensor, targets: Targets, objective: Objective) -> TokenLosses:
        """Every target of a pair carries the pair's whole loss, and their weights add up to one pair's share."""
        pairs, pair_of = targets[_PAIR_INDEX].unique(return_inverse=True)
        gains = targets[ADVANTAGES] * (logprobs - targets[REFERENCE_LOGPROBS])
        margins = self.settings.dpo_beta * logprobs.new_zeros(len(pairs)).index_add(0, pair_of, gains)
        margins = margins.index_select(0, pair_of)
        losses = -F.logsigmoid(margins) - self.settings.dpo_sft_coef * targets[_SFT_WEIGHTS] * logprobs
        weights = targets[_METRIC_WEIGHTS]
        return losses, {"preference_margin": weights * margins, "preference_accuracy": weights * (margins > 0)}

    def pair_losses(self, gains: np.ndarray) -> np.ndarray:
        """For validation. A gain is the chosen's log-ratio to the reference, less the rejected's."""
        return -F.logsigmoid(self.settings.dpo_beta * torch.tensor(gains)).numpy()

    def _mini_batch(self, groups: dict[int, TrajectoryGroup]) -> MiniBatch:
        counts = np.array([[each.target_count for each in group.trajectories] for group in groups.values()])
        items = []
        for (index, group), own in zip(groups.items(), counts, strict=True):
            weight = 1 / (len(groups) * own.sum())
            for trajectory, sign in zip(group.trajectories, self.advantages(group), strict=True):
                values = {
                    ADVANTAGES: sign,
                    LOSS_WEIGHTS: weight,
                    _PAIR_INDEX: index,
                    _SFT_WEIGHTS: 1 / (counts[:, 0].sum() * weight) if sign > 0 else 0.0,
                    _METRIC_WEIGHTS: weight * counts.sum(),
                }
                columns = {name: np.broadcast_to(value, trajectory.target_count) for name, value in values.items()}
                items.append(TrainingItem(trajectory, index, dict(trajectory.columns) | columns))
        return items
