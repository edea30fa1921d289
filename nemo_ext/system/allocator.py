"""Options of torch's CUDA and pinned-memory allocators, changed without losing the user's own, and of malloc."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")
_FIXED = "expandable_segments:False"
# Above this, pinned memory is neither rounded up to a power of two nor kept once it is freed.
EXACT_PINNING_MB = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def variables_without_expandable_segments() -> dict[str, str]:
    """This process's allocator variables, as an engine should get them.

    Sharing an expandable segment with another process needs ptrace rights, which clusters often withhold.
    """
    return {name: _EXPANDABLE.sub(_FIXED, os.environ[name]) for name in _VARIABLES if name in os.environ}


@contextmanager
def without_expandable_segments() -> Iterator[None]:
    """What is allocated within this can be shared through CUDA IPC."""
    before = _settings()
    _apply(_EXPANDABLE.sub(_FIXED, before))
    try:
        yield
    finally:
        _apply(before)


def pin_exact_sizes() -> None:
    """From now on, large pinned tensors take the host memory that they need and no more."""
    options = [_settings()]
    for name in ("pinned_max_round_threshold_mb", "pinned_max_cached_size_mb"):
        if name not in options[0]:
            options.append(f"{name}:{EXACT_PINNING_MB}")
    _apply(",".join(filter(None, options)))


def keep_freed_memory() -> None:
    """Makes malloc keep freed memory for reuse.

    A process that computes on the CPU would otherwise spend a fifth of an update on page faults.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 2**25)  # larger blocks still go back to the system at once
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Gives the system back the freed memory that malloc still holds.

    After `keep_freed_memory` a process stays as large as it ever was. This is for the end of rare, large work.
    """
    ctypes.CDLL(None).malloc_trim(0)


def _settings() -> str:
    import torch

    return torch._C._accelerator_getAllocatorSettings()


def _apply(settings: str) -> None:
    """torch resets every option that the text leaves out."""
    import torch

    torch._C._accelerator_setAllocatorSettings(settings)
