"""The head's peak memory on a CPU, at the real vocabulary, beside an unfused head: python -m benchmarks.head_memory"""

import multiprocessing
import time

import psutil
import torch

from nemo_ext.kernels.logprobs import Softmax, target_logprobs
from nemo_ext.policy.measuring import MemoryPeaks

TOKENS, WIDTH, VOCABULARY = 4096, 2048, 151_936


def unfused(hidden, weight, ids):
    """Without the entropy, which would need more."""
    return (hidden @ weight.T).log_softmax(1).gather(1, ids[:, None])


def ours(hidden, weight, ids):
    return target_logprobs(hidden, weight, ids, Softmax(1.0, torch.arange(151_669, VOCABULARY)))[0]


def measure(head):
    hidden, weight = (torch.empty(rows, WIDTH).normal_(std=0.1).requires_grad_() for rows in (TOKENS, VOCABULARY))
    peaks, before, start = MemoryPeaks(torch.device("cpu")), psutil.Process().memory_info().rss, time.perf_counter()
    with peaks.phase("head"):
        head(hidden, weight, torch.randint(150_000, (TOKENS,))).sum().backward()
    return (peaks.take()["head"] - before - weight.nbytes) / 1e9, time.perf_counter() - start


if __name__ == "__main__":
    for head in (ours, unfused):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            gigabytes, seconds = pool.apply(measure, (head,))
        print(f"{head.__name__}: {gigabytes:.2f} GB beside the inputs and the weight's gradient, {seconds:.0f} s")
