"""Lets Megatron, which assumes CUDA, run on a CPU.

Only Megatron's own modules see the change: their name `torch` is rebound to a stand-in. Patching torch itself makes
transformers leave rotary buffers uninitialised, without an error.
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
    """Stands for streams and events: on a CPU, work is done when its call returns."""

    __init__ = synchronize = wait = wait_event = wait_stream = record = _nothing

    def record_event(self, *args: Any) -> "_Stream":
        return self


def _stand_in(module: ModuleType, **replacements: Any) -> ModuleType:
    stand_in = ModuleType(module.__name__)
    vars(stand_in).update(vars(module), __getattr__=functools.partial(getattr, module), **replacements)
    return stand_in


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return make


def _all_to_all_single(
    output: Any, source: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, **options: Any
) -> Any:
    """gloo takes split sizes only as lists."""
    splits = (output_split_sizes, input_split_sizes)
    to, away = (None if split is None else [int(size) for size in split] for split in splits)
    return torch.distributed.all_to_all_single(output, source, to, away, **options)


def _get_rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(state)


@functools.cache
def _torch_without_cuda() -> ModuleType:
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
    """Adapt the Megatron modules imported so far. It lasts for the process, and does nothing where there is a GPU."""
    if torch.cuda.is_available():
        return
    for name, module in list(sys.modules.items()):
        # None stands for a module whose import has been barred.
        if name.startswith("megatron.") and module is not None and vars(module).get("torch") is torch:
            vars(module)["torch"] = _torch_without_cuda()
    vars(sys.modules["megatron.core.tensor_parallel.random"]).update(
        _get_cuda_rng_state=_get_rng_state, _set_cuda_rng_state=_set_rng_state
    )
    avoid_transformer_engine()


def avoid_transformer_engine() -> None:
    """Where it is installed, Megatron takes its kernels for the optimizer and the router even with the local layers.

    This gives each of those names the value that it has where Transformer Engine is missing.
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
    """Megatron sorts parameters by the CUDA name of their `type()`, and calls `cuda()` on a tied embedding."""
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
