"""A meaningless reward and meaningless advantages, for checks and benchmarks that need a non-zero gradient.

A random model's answers all get the same score from a real reward, which makes every advantage zero.
"""

import zlib
from collections.abc import Sequence


def arbitrary(response: str) -> float:
    """Returns a pseudo-random reward from 0 to 0.99, computed from a hash of the response.

    The reward varies among a group's responses, so there is a gradient, and is the same in every run.
    """
    return zlib.crc32(response.encode()) % 100 / 100


def arbitrary_advantages(rewards: Sequence[float]) -> list[float]:
    """Returns advantages that alternate between 1 and -1 over a group's answers, whatever their rewards are."""
    return [(-1.0) ** place for place in range(len(rewards))]
