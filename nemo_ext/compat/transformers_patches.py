"""Where transformers' models need help to serve as a reference."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

NEEDED_BY = {"transformers": ">=5.19,<5.24"}

_RULE = "torch_chunk_gated_delta_rule"


def with_its_own_delta_rule(model: Any) -> AbstractContextManager[Any]:
    """Where flash-linear-attention is installed, transformers calls its kernels even on a CPU, and crashes."""
    module = sys.modules[type(model).__module__]
    if not hasattr(module, _RULE):
        return nullcontext()
    return mock.patch.object(module, _RULE, inspect.unwrap(getattr(module, _RULE)))
