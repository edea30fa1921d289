"""Patches that let transformers' models run as the reference against which nemo-ext's own are checked."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

NEEDED_BY = {"transformers": ">=5.19,<5.24"}

_RULE = "torch_chunk_gated_delta_rule"


def with_torch_delta_rule(model: Any) -> AbstractContextManager[Any]:
    """Returns a context manager in which a transformers model uses its plain PyTorch gated delta rule.

    Where flash-linear-attention is installed, transformers calls those GPU kernels even on a CPU, and crashes. A model
    without the delta rule is unaffected.
    """
    module = sys.modules[type(model).__module__]
    if not hasattr(module, _RULE):
        return nullcontext()
    return mock.patch.object(module, _RULE, inspect.unwrap(getattr(module, _RULE)))
