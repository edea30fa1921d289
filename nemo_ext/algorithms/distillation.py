"""The teacher's term."""

import torch
from torch import Tensor

from nemo_ext.algorithms.losses import Targets
from nemo_ext.core.token_columns import TEACHER_LOGPROBS, TEACHER_TOP_LOGPROBS, TOP_LOGPROBS


def sampled_kl(logprobs: Tensor, targets: Targets) -> Tensor:
    """Its mean over sampled tokens is KL(policy, teacher). It has no gradient."""
    return logprobs.detach() - targets[TEACHER_LOGPROBS]


def top_k_kl(targets: Targets) -> Tensor:
    """KL(teacher, policy) over the teacher's likeliest tokens, with all the others as one more."""
    top = targets[TEACHER_TOP_LOGPROBS].exp()
    teacher = torch.cat([top, (1 - top.sum(1, keepdim=True)).clamp(min=0)], dim=1)
    return (torch.xlogy(teacher, teacher) - teacher * targets[TOP_LOGPROBS]).sum(1)
