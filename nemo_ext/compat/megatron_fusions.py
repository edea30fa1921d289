"""Lets Megatron fuse gradient accumulation using only Transformer Engine's kernels, without Apex installed."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from megatron.core.tensor_parallel import layers

NEEDED_BY = {"megatron-core": "==0.21.*"}


def skip_apex_check() -> AbstractContextManager[Any]:
    """Returns a context manager that skips Megatron's check for Apex's gradient accumulation kernel.

    Use it while building a model. With the fusion on, Megatron refuses to build the output layer without that kernel,
    although nemo-ext never calls the layer.
    """
    return mock.patch.object(layers, "_grad_accum_fusion_available", True)
