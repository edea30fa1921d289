"""Computes checksums of large files, with a hash that is about as fast as reading memory."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_MOST_THREADS = 8


def hash_file(path: Path) -> str:
    """Returns a file's 128-bit XXH3 checksum in hexadecimal. It detects corruption, but is not cryptographic."""
    import xxhash  # imported here, because `make gpu-check` runs without this package

    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def hash_files(paths: Sequence[Path]) -> list[str]:
    """Returns each file's checksum, in order, hashing several files at once in threads."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as threads:
        return list(threads.map(hash_file, paths))
