"""For checks and benchmarks that need a gradient from a random model."""

import zlib


def arbitrary(response: str) -> float:
    """Varies within every group, and is the same in every run."""
    return zlib.crc32(response.encode()) % 100 / 100
