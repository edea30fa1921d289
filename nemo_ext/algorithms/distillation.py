"""The teacher's term."""

import torch
from torch import Tensor

from nemo_ext.algorithms.losses import Targets
from nemo_ext.token_columns import TEACHER_LOGPROBS, TEACHER_TOP_LOGPROBS, TOP_LOGPROBS

_LEAST_REST = 1e-6  # below this, one less a sum of probabilities is rounding


def sampled_kl(logprobs: Tensor, targets: Targets) -> Tensor:
    """Its mean over sampled tokens is KL(policy, teacher). It has no gradient."""
    return logprobs.detach() - targets[TEACHER_LOGPROBS]


def top_k_kl(targets: Targets) -> Tensor:
    """KL(teacher, policy) over the teacher's likeliest tokens, with all the others as one more."""
    teacher, policy = _with_the_rest(targets[TEACHER_TOP_LOGPROBS]), _with_the_rest(targets[TOP_LOGPROBS])
    return (teacher.exp() * (teacher - policy)).sum(1)


def _with_the_rest(logprobs: Tensor) -> Tensor:
    rest = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=_LEAST_REST)
    return torch.cat([logprobs, rest.log()], dim=1)
