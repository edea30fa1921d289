"""Checksums of large files, at about the speed of memory."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_MOST_THREADS = 8


def hash_file(path: Path) -> str:
    """XXH3, of 128 bits. It finds damage, and is no defence against a forger."""
    import xxhash  # `make gpu-check` does without

    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def hash_files(paths: Sequence[Path]) -> list[str]:
    """Several at a time."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as threads:
        return list(threads.map(hash_file, paths))
