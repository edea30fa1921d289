"""Direct Preference Optimization (DPO), which trains on pairs of a chosen and a rejected conversation."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.algorithms.algorithm import Algorithm
from nemo_ext.algorithms.batch import MiniBatch, TrainingItem
from nemo_ext.algorithms.losses import Objective, Targets, TokenLosses
from nemo_ext.core.token_columns import ADVANTAGES, LOSS_WEIGHTS, REFERENCE_LOGPROBS
from nemo_ext.core.trajectory import TrajectoryGroup

# The names of the extra per-token columns that DPO's loss reads.
_PAIR_INDEX = "pair_index"  # which pair the token is in
_SFT_WEIGHTS = "sft_weights"  # times the loss weights, these average the SFT term over the chosen answers' tokens
_METRIC_WEIGHTS = "metric_weights"  # these turn a metric's mean over tokens into a mean over pairs


class Preferences(Algorithm):
    """The DPO algorithm. Each group is a pair: the chosen conversation, and then the rejected one.

    The loss needs both conversations of a pair in the same micro-batch, which the packing planner ensures. A
    conversation may have several branches, which `TrajectoryGroup.episodes` then numbers 0 or 1.
    """

    def advantages(self, group: TrajectoryGroup) -> list[np.ndarray]:
        """Returns +1 for the chosen conversation and -1 for the rejected one, which are their signs in DPO's margin."""
        return [np.array(-1.0 if side else 1.0) for side in _sides(group)]

    def token_losses(self, logprobs: Tensor, entropy: Tensor, targets: Targets, objective: Objective) -> TokenLosses:
        """Returns each target token's DPO loss, with any SFT term, and the preference margin and accuracy as metrics.

        Every target token of a pair is given the pair's whole loss. Their loss weights add up to one pair's share of
        the mini-batch.
        """
        pairs, pair_of = targets[_PAIR_INDEX].unique(return_inverse=True)
        gains = targets[ADVANTAGES] * (logprobs - targets[REFERENCE_LOGPROBS])
        margins = self.settings.dpo_beta * logprobs.new_zeros(len(pairs)).index_add(0, pair_of, gains)
        margins = margins.index_select(0, pair_of)
        losses = -F.logsigmoid(margins) - self.settings.dpo_sft_coef * targets[_SFT_WEIGHTS] * logprobs
        weights = targets[_METRIC_WEIGHTS]
        return losses, {"preference_margin": weights * margins, "preference_accuracy": weights * (margins > 0)}

    def pair_losses(self, gains: np.ndarray) -> np.ndarray:
        """Returns the DPO loss of each validation pair.

        `gains` has, for each pair, the chosen answer's log-ratio of policy to reference minus the rejected answer's.
        """
        return -F.logsigmoid(self.settings.dpo_beta * torch.tensor(gains)).numpy()

    def _mini_batch(self, groups: dict[int, TrajectoryGroup]) -> MiniBatch:
        counts = np.array(
            [np.bincount(_sides(pair), [each.target_count for each in pair.trajectories]) for pair in groups.values()]
        )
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


def _sides(pair: TrajectoryGroup) -> list[int]:
    """Returns 0 for each trajectory of a pair's chosen conversation, and 1 for each of the rejected one."""
    return pair.episodes or [0, 1]
