"""The KL divergences between the policy and a teacher model, which on-policy distillation minimises."""

import torch
from torch import Tensor

from nemo_ext.algorithms.losses import Targets
from nemo_ext.core.token_columns import TEACHER_LOGPROBS, TEACHER_TOP_LOGPROBS, TOP_LOGPROBS


def sampled_kl(logprobs: Tensor, targets: Targets) -> Tensor:
    """Returns the policy's log-prob minus the teacher's for each sampled token, without a gradient.

    The mean of these values estimates the reverse KL divergence, KL(policy || teacher).
    """
    return logprobs.detach() - targets[TEACHER_LOGPROBS]


def top_k_kl(targets: Targets) -> Tensor:
    """Returns the forward KL divergence, KL(teacher || policy), at each target token, over the teacher's top-k tokens.

    All the other tokens of the vocabulary together count as one more outcome.
    """
    top = targets[TEACHER_TOP_LOGPROBS].exp()
    teacher = torch.cat([top, (1 - top.sum(1, keepdim=True)).clamp(min=0)], dim=1)
    return (torch.xlogy(teacher, teacher) - teacher * targets[TOP_LOGPROBS]).sum(1)
