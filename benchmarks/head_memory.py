"""Compares the peak memory of nemo-ext's chunked output head with an unfused one, on a CPU, at Qwen3's vocabulary size.

Usage: python -m benchmarks.head_memory
"""

import itertools

import torch

from nemo_ext.models.kernels.logprobs import SoftmaxSettings, target_logprobs

TOKENS, WIDTH, VOCABULARY = 4096, 2048, 151_936


def unfused(hidden, weight, ids):
    """Returns the log-probs of `ids` by computing all the logits at once.

    The entropy is left out, since it would need still more memory.
    """
    return (hidden @ weight.T).log_softmax(1).gather(1, ids[:, None])


def ours(hidden, weight, ids):
    """Returns the log-probs of `ids` from nemo-ext's chunked output head."""
    return target_logprobs(hidden, weight, ids, SoftmaxSettings(1.0, torch.arange(151_669, VOCABULARY)))[0]


def measure(head):
    """Returns the peak bytes of a forward and backward pass through `head`, excluding inputs and the weight's gradient.

    It counts torch's allocations, since the process's resident size changes whenever the system reclaims pages.
    """
    hidden, weight = (torch.empty(rows, WIDTH).normal_(std=0.1).requires_grad_() for rows in (TOKENS, VOCABULARY))
    with torch.profiler.profile(profile_memory=True) as profile:
        head(hidden, weight, torch.randint(150_000, (TOKENS,))).sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")) - weight.nbytes


if __name__ == "__main__":
    for head in (ours, unfused):
        print(f"{head.__name__}: {measure(head) / 1e9:.2f} GB beside the inputs and the weight's gradient")
