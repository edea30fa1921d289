"""Small disks that really fill up, each mounted in a namespace of its own so that no other process sees it."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest


@cache
def _can_mount():
    return subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0


def require_mounts():
    if not _can_mount():
        pytest.skip("needs root, to make a mount namespace")


def mount_small_disk(folder, size):
    """Mounts a tmpfs of `size` bytes on `folder`, for the calling thread and whatever it starts from now on."""
    os.unshare(os.CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "small", folder], check=True)


def on_a_small_disk(folder, size, function):
    """Calls `function` in a thread for which `folder` is an empty disk of `size` bytes."""
    require_mounts()
    with ThreadPoolExecutor(1, initializer=mount_small_disk, initargs=(folder, size)) as thread:
        thread.submit(function).result()


def fill(folder, leave=0):
    """Writes a file that leaves only `leave` bytes free on the folder's disk, and returns its path."""
    filler = folder / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(folder).free - leave))
    return filler
