"""Tunes the memory allocators: PyTorch's for CUDA and pinned memory, and glibc's malloc.

Changes to PyTorch's allocator options keep the other options that the user has set.
"""

import ctypes
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")
_FIXED = "expandable_segments:False"
# A pinned allocation larger than this is neither rounded up to a power of two nor kept once it is freed.
EXACT_PINNING_MB = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_RELEASE_SECONDS = 30
_released_at = time.monotonic()


def use_expandable_segments() -> None:
    """Lets PyTorch grow its segments of GPU memory in this process, unless the user has set that option either way.

    Every micro-batch has tensors of new sizes, which would fragment segments of a fixed size. The environment is not
    changed, so no other process inherits the option.
    """
    if "expandable_segments" not in (before := _settings()):
        _apply(",".join(filter(None, [before, "expandable_segments:True"])))


def variables_without_expandable_segments() -> dict[str, str]:
    """Returns this process's PyTorch allocator environment variables with expandable segments turned off.

    Inference engines are started with these. Sharing an expandable segment with another process needs ptrace rights,
    which clusters often withhold.
    """
    return {name: _EXPANDABLE.sub(_FIXED, os.environ[name]) for name in _VARIABLES if name in os.environ}


@contextmanager
def without_expandable_segments() -> Iterator[None]:
    """Turns off PyTorch's expandable segments in the `with` block, so that its tensors can be shared by CUDA IPC."""
    before = _settings()
    _apply(_EXPANDABLE.sub(_FIXED, before))
    try:
        yield
    finally:
        _apply(before)


def pin_exact_sizes() -> None:
    """Makes PyTorch allocate large pinned tensors at their exact size, and release their memory when they are freed.

    By default it rounds each up to a power of two and caches it, which wastes host memory. The change lasts for the
    process. An option that the user has set is left alone.
    """
    options = [_settings()]
    for name in ("pinned_max_round_threshold_mb", "pinned_max_cached_size_mb"):
        if name not in options[0]:
            options.append(f"{name}:{EXACT_PINNING_MB}")
    _apply(",".join(filter(None, options)))


def keep_freed_memory() -> None:
    """Makes malloc keep freed memory for reuse instead of returning it to the operating system.

    A process that trains on the CPU would otherwise spend a fifth of an update on page faults.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 2**25)  # larger blocks still go back to the system at once
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Returns malloc's free pages to the operating system, unless that was done in the last half minute.

    After `keep_freed_memory`, a process must call this regularly. Its tensors have new sizes in every step, so the
    heap fragments, and would grow by gigabytes that are free but still resident. The pause between two releases keeps
    short steps from paying for the page faults each time.
    """
    global _released_at
    if time.monotonic() - _released_at >= _RELEASE_SECONDS:
        ctypes.CDLL(None).malloc_trim(0)
        _released_at = time.monotonic()


def _settings() -> str:
    import torch

    return torch._C._accelerator_getAllocatorSettings()


def _apply(settings: str) -> None:
    """Replaces PyTorch's allocator options. Any option that `settings` leaves out is reset to its default."""
    import torch

    torch._C._accelerator_setAllocatorSettings(settings)
