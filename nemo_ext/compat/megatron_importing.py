"""Keeps Megatron from importing two large libraries that a trainer rank does not use."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

NEEDED_BY = {"megatron-core": "==0.21.*"}


@contextmanager
def lean_imports() -> Iterator[None]:
    """Its timers import W&B wherever that is installed, and its decorators torch's compiler, even when that is off."""
    with ExitStack() as stack:
        if "wandb" not in sys.modules:
            sys.modules["wandb"] = None  # type: ignore[assignment]
            stack.callback(sys.modules.pop, "wandb")
        if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            stack.enter_context(mock.patch.object(torch, "compile", _uncompiled))
        yield


def _uncompiled(function: Callable[..., Any] | None = None, **_: Any) -> Callable[..., Any]:
    return _uncompiled if function is None else function
