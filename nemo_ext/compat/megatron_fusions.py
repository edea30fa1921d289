"""Lets Megatron fuse gradient accumulation with Transformer Engine's kernels alone."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from megatron.core.tensor_parallel import layers

NEEDED_BY = {"megatron-core": "==0.21.*"}


def without_asking_for_apex() -> AbstractContextManager[Any]:
    """For building a model. Its output layer would refuse to be made without Apex's kernel, but is never called."""
    return mock.patch.object(layers, "_grad_accum_fusion_available", True)
