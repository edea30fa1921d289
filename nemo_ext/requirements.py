"""Checks what is installed, without importing it. Runs in the driver and on every node before a GPU is taken."""

import importlib.metadata
import socket
from collections.abc import Iterable

from nemo_ext.errors import UserError

# Package: the oldest release that works, and how to get it.
_PACKAGES = {
    "transformers": ((5, 23), "pip install 'transformers>=5.23,<5.24'"),
    "megatron-core": ((0, 21), "pip install megatron-core==0.21.0"),
}
ALWAYS = ("transformers", "megatron-core")


def require(packages: Iterable[str] = ALWAYS) -> None:
    for package in packages:
        oldest, remedy = _PACKAGES[package]
        try:
            found = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found = None
        if found is None or tuple(int(part) for part in found.split(".")[:2]) < oldest:
            raise UserError(
                f"{package} {oldest[0]}.{oldest[1]} or later is needed, "
                f"but {socket.gethostname()} has {found or 'none'}: {remedy}"
            )
