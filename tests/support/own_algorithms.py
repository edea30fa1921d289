"""The GRPO and GSPO losses and their advantage as user-defined functions, to compare with the built-in ones."""

import torch

from nemo_ext import answer_mean


def standardised(rewards):
    return (rewards - rewards.mean()) / max(rewards.std(ddof=1), 1e-6)


def grpo(logprobs, old_logprobs, advantages, low=0.2, high=0.2):
    return _clipped((logprobs - old_logprobs).exp(), advantages, low, high)


def gspo(logprobs, old_logprobs, advantages, answer_index, low=3e-4, high=4e-4):
    return _clipped(answer_mean(logprobs - old_logprobs, answer_index).exp(), advantages, low, high)


def _clipped(ratio, advantages, low, high):
    bounded = ratio.clamp(1 - low, 1 + high)
    return -torch.minimum(ratio * advantages, bounded * advantages), {"outside": (bounded != ratio).float()}
