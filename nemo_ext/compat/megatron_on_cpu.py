"""Lets Megatron, which assumes CUDA, run on a CPU.

Only Megatron's own modules see the change: their global name `torch` is rebound to a copy of the module with CPU
versions of the CUDA calls. Patching torch itself would make transformers leave its rotary buffers uninitialised,
without an error.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any
from unittest import mock

import torch

NEEDED_BY = {"megatron-core": "==0.21.*"}

_CPU = torch.device("cpu")
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _Stream:
    """A CUDA stream or event that does nothing. On a CPU, work has finished when its call returns."""

    __init__ = synchronize = wait = wait_event = wait_stream = record = _nothing

    def record_event(self, *args: Any) -> "_Stream":
        return self


def _stand_in(module: ModuleType, **replacements: Any) -> ModuleType:
    """Returns a copy of a module with some attributes replaced. The original module is unchanged."""
    stand_in = ModuleType(module.__name__)
    vars(stand_in).update(vars(module), __getattr__=functools.partial(getattr, module), **replacements)
    return stand_in


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wraps a tensor factory such as `torch.zeros`, so that a request for a CUDA device gives a CPU tensor."""

    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return make


def _all_to_all_single(
    output: Any, source: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, **options: Any
) -> Any:
    """Calls `torch.distributed.all_to_all_single` with the split sizes as lists, the only form that gloo accepts."""
    splits = (output_split_sizes, input_split_sizes)
    output_sizes, input_sizes = (None if split is None else [int(size) for size in split] for split in splits)
    return torch.distributed.all_to_all_single(output, source, output_sizes, input_sizes, **options)


def _get_rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(state)


@functools.cache
def _torch_without_cuda() -> ModuleType:
    """Returns the replacement for `torch` that Megatron's modules use on a CPU."""
    cuda = _stand_in(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=_nothing,
        Stream=_Stream,
        Event=_Stream,
        current_stream=_Stream,
        default_stream=_Stream,
        stream=lambda stream: nullcontext(),
        is_current_stream_capturing=lambda: False,
        get_rng_state=_get_rng_state,
        manual_seed=torch.default_generator.manual_seed,
    )
    distributed = _stand_in(torch.distributed, all_to_all_single=_all_to_all_single)
    factories = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
    return _stand_in(torch, cuda=cuda, distributed=distributed, **factories)


def adapt_megatron() -> None:
    """Patches the Megatron modules imported so far to run on a CPU.

    The patches last for the life of the process. On a machine with a GPU this does nothing.
    """
    if torch.cuda.is_available():
        return
    for name, module in list(sys.modules.items()):
        # An entry of None in `sys.modules` marks a module whose import is blocked.
        if name.startswith("megatron.") and module is not None and vars(module).get("torch") is torch:
            vars(module)["torch"] = _torch_without_cuda()
    vars(sys.modules["megatron.core.tensor_parallel.random"]).update(
        _get_cuda_rng_state=_get_rng_state, _set_cuda_rng_state=_set_rng_state
    )
    avoid_transformer_engine()


def avoid_transformer_engine() -> None:
    """Makes Megatron's optimizer and MoE router use their PyTorch fallbacks instead of Transformer Engine's kernels.

    Where Transformer Engine is installed, Megatron uses those kernels even with its own local layers. This sets each
    affected name to the value that it has where Transformer Engine is missing.
    """
    from megatron.core import optimizer, utils
    from megatron.core.optimizer import clip_grads, distrib_optimizer
    from megatron.core.transformer.moe import moe_utils

    scaling = {
        "multi_tensor_applier": utils.local_multi_tensor_applier,
        "multi_tensor_scale_impl": utils.local_multi_tensor_scale,
    }
    vars(optimizer).update(Adam=torch.optim.AdamW, USING_PYTORCH_OPTIMIZER=True)
    vars(sys.modules["megatron.core.optimizer.optimizer"]).update(scaling)
    vars(clip_grads).update(scaling, l2_norm_impl=utils.local_multi_tensor_l2_norm, multi_tensor_scale_tensor_impl=None)
    vars(distrib_optimizer).update(Adam=torch.optim.Adam, HAVE_APEX_OR_TE=False, USING_TE_OPTIMIZER=False)
    vars(moe_utils).update(te_general_gemm=None)


@contextmanager
def cuda_tensor_methods() -> Iterator[None]:
    """Makes CPU tensors pass for CUDA tensors in the `with` block, for building Megatron's model and optimizer.

    Megatron sorts parameters by the CUDA name of their `type()`, and calls `cuda()` on a tied embedding. On a machine
    with a GPU this does nothing.
    """
    if torch.cuda.is_available():
        yield
        return

    def cuda_name(parameter: torch.Tensor) -> str:
        return torch.Tensor.type(parameter).replace("torch.", "torch.cuda.")

    with (
        mock.patch.object(torch.nn.Parameter, "type", cuda_name),
        mock.patch.object(torch.Tensor, "cuda", torch.Tensor.cpu),
    ):
        yield
