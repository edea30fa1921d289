"""Keeps Megatron from importing W&B and PyTorch's compiler, two large libraries, when a trainer rank needs neither."""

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
    """Keeps Megatron modules imported in the `with` block from also importing W&B and PyTorch's compiler.

    Megatron's timers import W&B wherever it is installed, and its `torch.compile` decorators import the compiler even
    when compilation is off. The compiler is skipped only if `TORCHDYNAMO_DISABLE=1`.
    """
    with ExitStack() as stack:
        if "wandb" not in sys.modules:
            sys.modules["wandb"] = None  # type: ignore[assignment]
            stack.callback(sys.modules.pop, "wandb")
        if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            stack.enter_context(mock.patch.object(torch, "compile", _uncompiled))
        yield


def _uncompiled(function: Callable[..., Any] | None = None, **_: Any) -> Callable[..., Any]:
    """A replacement for the `torch.compile` decorator that returns the function unchanged."""
    return _uncompiled if function is None else function
