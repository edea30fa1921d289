"""Tries a user's loss and advantage on made-up answers, so that most mistakes show before a GPU is taken."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_ext.algorithms.functions import AdvantageFunction, UsersLoss
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Completion, Trajectory, TrajectoryGroup

_LENGTHS = (5, 1, 9, 4)
_ADVANTAGES = (1.2, -0.7, 0.0, -0.5)


def try_loss(loss: UsersLoss) -> None:
    """On a step's first update, where the old log-probs are the present ones, and on a later one."""
    gradients = []
    for drift in (0.0, 0.1):
        columns = _made_up_columns(drift)
        together = _losses_and_gradient(loss, columns)
        answers = zip(*(values.split(_LENGTHS) for values in columns.values()), strict=True)
        alone = [_losses_and_gradient(loss, dict(zip(columns, answer, strict=True))) for answer in answers]
        if not torch.allclose(together, torch.cat(alone, dim=1), rtol=1e-3, atol=1e-5):
            raise UserError(
                f"{loss.name} gives an answer another loss or gradient when it is alone, so packing would change the "
                "result. Take means within an answer, with nemo_ext.answer_mean, and leave the rest to loss_mean"
            )
        gradients.append(together[1:])
    if not torch.cat(gradients).any():
        raise UserError(f"{loss.name} has a gradient of zero everywhere")


def _made_up_columns(drift: float) -> dict[str, Tensor]:
    generator, lengths = torch.Generator().manual_seed(0), torch.tensor(_LENGTHS)

    def noise() -> Tensor:
        return torch.rand(sum(_LENGTHS), generator=generator)

    logprobs = -0.3 - 3 * noise()
    columns = {"logprobs": logprobs, "old_logprobs": logprobs + drift * (2 * noise() - 1), "entropy": 2 * noise()}
    for name in ("sampler_logprobs", "reference_logprobs", "teacher_logprobs"):
        columns[name] = logprobs + 0.2 * (noise() - 0.5)
    columns["advantages"] = torch.tensor(_ADVANTAGES).repeat_interleave(lengths)
    return columns | {"answer_index": torch.arange(len(lengths)).repeat_interleave(lengths)}


def _losses_and_gradient(loss: UsersLoss, columns: dict[str, Tensor]) -> Tensor:
    """[3, targets]: the losses, and the gradients of the log-probs and the entropy."""
    leaves = {name: columns[name].clone().requires_grad_() for name in ("logprobs", "entropy")}
    losses, _ = loss(columns | leaves | {"answer_index": columns["answer_index"] - columns["answer_index"][0]})
    gradients = torch.autograd.grad(losses.sum(), list(leaves.values()), materialize_grads=True)
    return torch.stack([losses.detach().float(), *gradients])


def try_advantage(advantage: AdvantageFunction, row: dict[str, Any], reward_names: Sequence[str], answers: int) -> None:
    """On a group whose rewards vary, and on one where they are equal, as they often are."""
    prompt = Trajectory(np.zeros(1, np.int64), np.zeros(1, bool))
    trajectories = []
    for length in np.resize(_LENGTHS, answers):
        trajectories.append(prompt.extended(Completion(np.arange(length), np.full(length, -1, np.float32), False, 0)))
    for rewards in (np.linspace(0, 1, answers).tolist(), [0.0] * answers):
        scores = dict.fromkeys(reward_names, rewards)
        advantage(TrajectoryGroup("a made-up group", trajectories, rewards, row=row, scores=scores))
