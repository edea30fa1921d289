"""malloc's settings for a process that computes on the CPU."""

import subprocess
import sys

# Small blocks that stay alive between large ones that are freed, as a cache's entries do between activations.
FRAGMENTING = """
import psutil
from nemo_ext.system import allocator

def resident_mb():
    return psutil.Process().memory_info().rss // 2**20

allocator.keep_freed_memory()
start = resident_mb()
blocks = [b"x" * size for _ in range(50) for size in (2**22, 2**12)]
del blocks[::2]
allocator.release_freed_memory()
kept = resident_mb() - start
allocator._released_at -= allocator._RELEASE_SECONDS
allocator.release_freed_memory()
print(kept, resident_mb() - start)
"""


def test_a_fragmented_heap_is_kept_for_reuse_and_given_back_now_and_then():
    kept, later = map(int, subprocess.check_output([sys.executable, "-c", FRAGMENTING]).split())
    assert kept > 190 and later < 10
