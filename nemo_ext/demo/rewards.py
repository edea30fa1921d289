"""For checks and benchmarks that need a gradient from a random model."""

import zlib
from collections.abc import Sequence


def arbitrary(response: str) -> float:
    """Varies within every group, and is the same in every run."""
    return zlib.crc32(response.encode()) % 100 / 100


def arbitrary_advantages(rewards: Sequence[float]) -> list[float]:
    """Whatever the rewards are."""
    return [(-1.0) ** place for place in range(len(rewards))]
