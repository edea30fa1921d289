"""Measures the time and memory needed to pack 10,000 and 100,000 trajectories into micro-batches.

Usage: python -m benchmarks.packing
"""

import tracemalloc
from functools import partial

import numpy as np

from benchmarks.common import GROUP_SIZE, alternate, spread
from nemo_ext.core.trajectory import Completion, Image, ImageSpan, Trajectory
from nemo_ext.models.qwen2_vl.positions import mrope_positions
from nemo_ext.packing.planner import Planner


def batch(count):
    """Returns `count` random trajectories, and the index of each one's group.

    A prompt has 300 tokens, of which 256 are an image. An answer has 32 to 512 tokens.
    """
    random, trajectories = np.random.default_rng(0), []
    for group in range(count // GROUP_SIZE):
        span = ImageSpan(4, Image(str(group), np.empty((0, 0, 3), np.uint8), (16, 16)))
        prompt = Trajectory(random.integers(0, 150_000, 300), np.zeros(300, bool), (span,))
        for length in random.integers(32, 513, GROUP_SIZE):
            answer = Completion(random.integers(0, 150_000, length), np.zeros(length, np.float32), False, 0)
            trajectories.append(prompt.extended(answer))
    return trajectories, [index // GROUP_SIZE for index in range(count)]


def main():
    """Packs a batch of each size, and prints the time and the peak memory."""
    planner = Planner(mrope_positions, 16384, ranks=8, multiple=2)
    plans = {count: partial(planner.plan, *batch(count)) for count in (10_000, 100_000)}
    for count, seconds in alternate(plans, rounds=3).items():
        tracemalloc.start()
        plans[count]()
        print(f"{count:,} trajectories: {spread(seconds)} s, peak {tracemalloc.get_traced_memory()[1] / 1e9:.2f} GB")
        tracemalloc.stop()


if __name__ == "__main__":
    main()
