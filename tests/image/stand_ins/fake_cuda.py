"""A GPU, and the other ranks, for fake tensors. It changes torch itself, so it needs a process of its own.

Fake tensors have shapes, dtypes and devices but no values. So this also supplies what depends on values: the experts
are evenly loaded, the tower is told its images' sizes, and a neighbouring stage sends what the pack's length implies.
"""

import dataclasses
import functools
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.distributed as dist
import transformer_engine_torch
import triton
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes as with_real_tensors
from transformer_engine.pytorch.attention.dot_product_attention import utils as attention_utils
from transformers.models.qwen3_vl_moe import modeling_qwen3_vl_moe

from nemo_ext.compat import megatron_on_cpu
from nemo_ext.models.qwen2_vl.family import Qwen2VL
from nemo_ext.models.reading import WeightFiles
from tests.image.stand_ins import hollow_kernels
from tests.image.stand_ins.binding import H100, replace_kernels
from tests.image.stand_ins.meter import Meter


def _nothing(*args, **kwargs):
    return None


def install():
    """Call it before the rank joins the others."""
    _pretend_there_is_a_gpu()
    _pretend_there_are_other_ranks()
    _supply_values()
    _supply_image_sizes()
    replace_kernels(transformer_engine_torch, hollow_kernels.CUDA_KERNELS)
    triton.runtime.JITFunction.run = triton.runtime.Autotuner.run = _launch
    WeightFiles.__init__ = WeightFiles.load = _nothing
    # It refuses its fused kernel for any subclass of Tensor.
    choose = attention_utils.get_attention_backend
    attention_utils.get_attention_backend = lambda given: choose(dataclasses.replace(given, qkv_type=torch.Tensor))


@contextmanager
def metered():
    """Within this, every new tensor is fake and counted."""
    meter = Meter()
    resize, empty = torch.UntypedStorage.resize_, torch.empty

    def counted_resize(storage, size):
        resize(storage, size)
        meter.resized(storage)

    def maybe_pinned(*args, pin_memory=False, **kwargs):
        return meter.pinned(empty(*args, **kwargs)) if pin_memory else empty(*args, **kwargs)

    torch.UntypedStorage.resize_, torch.empty = counted_resize, maybe_pinned
    FakeTensor.pin_memory = lambda tensor: meter.pinned(tensor.clone())
    with FakeTensorMode(allow_non_fake_inputs=True), meter, torch.autograd.set_multithreading_enabled(False):
        yield meter


def _launch(kernel, *args, grid=None, warmup=False, **kwargs):
    hollow_kernels.on_the_gpu(args, kwargs)


def _pretend_there_is_a_gpu():
    def random_state(*args, **kwargs):
        with with_real_tensors():
            return torch.zeros(16, dtype=torch.uint8)

    idle = ("set_device", "synchronize", "empty_cache", "manual_seed", "manual_seed_all", "reset_peak_memory_stats")
    vars(torch.cuda).update(dict.fromkeys((*idle, "ipc_collect", "_lazy_init"), _nothing))
    vars(torch.cuda).update(
        dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), megatron_on_cpu._Stream)
    )
    vars(torch.cuda).update(
        is_available=lambda: True,
        current_device=lambda: 0,
        stream=lambda stream: nullcontext(),
        is_current_stream_capturing=lambda: False,
        get_rng_state=random_state,
        get_device_properties=lambda device=None: H100,
        get_device_capability=lambda device=None: (H100.major, H100.minor),
        max_memory_allocated=lambda: 0,
    )
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.set_rng_state = _nothing
    vars(megatron_random).update(_get_cuda_rng_state=random_state, _set_cuda_rng_state=_nothing)
    megatron_random.CudaRNGStatesTracker.fork = lambda *args: nullcontext()
    fake_tensor.init_gpu_context, FakeTensorMode.avoid_device_init = _nothing, True
    torch.nn.Module._apply = _move_module
    torch._fused_adamw_ = _nothing
    torch.nn.functional.scaled_dot_product_attention = _flash_attention


def _move_module(module, convert, recurse=True):
    """torch's own changes a parameter's `data`, which cannot take a fake tensor to another device."""
    for child in module.children():
        child._apply(convert)
    for name, parameter in module.named_parameters(recurse=False):
        if (moved := convert(parameter.detach())).device != parameter.device:
            module._parameters[name] = new = torch.nn.Parameter(moved, parameter.requires_grad)
            vars(new).update(vars(parameter) | vars(new))
    for name, buffer in module.named_buffers(recurse=False):
        module._buffers[name] = convert(buffer)
    return module


def _flash_attention(query, key, value, **options):
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]


def _pretend_there_are_other_ranks():
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 - it registers the back end

    def gather_objects(gathered, own, group=None):
        gathered[:] = [own] * len(gathered)

    start, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda backend, **options: start("fake", **options)
    dist.new_group = lambda *args, **options: new_group(*args, **options | {"backend": None, "pg_options": None})
    dist.all_gather_object = gather_objects
    param_and_grad_buffer._coalescing_manager = lambda *args, **kwargs: nullcontext(megatron_on_cpu._Stream())


def _supply_values():
    def even_load(dispatcher, point, tokens_per_expert=None):
        rows = dispatcher.num_out_tokens
        dispatcher.input_splits = dispatcher.output_splits = _spread(rows, dispatcher.ep_size)
        with with_real_tensors():
            return _Known(_spread(rows, dispatcher.num_local_experts))

    def remembering_lists(data, *args, **kwargs):
        made = make_tensor(data, *args, **kwargs)
        if isinstance(data, list):
            made.tolist = lambda: data
        return made

    make_tensor, torch.tensor = torch.tensor, remembering_lists
    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = even_load
    FakeTensor.__float__, FakeTensor.__int__, FakeTensor.__bool__ = (lambda _: 1.0), (lambda _: 1), (lambda _: True)
    FakeTensor.numpy = lambda tensor: np.ones(tensor.shape, np.float32)
    FakeTensor.unique_consecutive = lambda tensor, return_counts: (tensor[:1], tensor[:1])  # as if of one answer


class _Known(list):
    def tolist(self):
        return list(self)


def _spread(total, parts):
    return [total // parts + (part < total % parts) for part in range(parts)]


def _supply_image_sizes():
    """transformers turns the images' grids into indices. Here that is done on the host, from a real copy."""
    real = {}
    prepare = Qwen2VL.vision_inputs

    def vision_inputs(family, processor, images):
        with with_real_tensors():
            real.update(prepare(family, processor, images))
        return {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in real.items()}

    def from_the_real_grids(function, grids, *args, **kwargs):
        with with_real_tensors():
            results = function(real["grid_thw"], *args, **kwargs)
            if function.__name__ == "get_vision_attention_seqlens":
                return results[0].numpy(), results[1]

        def like(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=grids.device)

        return like(results) if torch.is_tensor(results) else tuple(map(like, results))

    Qwen2VL.vision_inputs = vision_inputs
    for what in ("interpolation_indices_and_weights", "position_ids", "attention_seqlens"):
        function = getattr(modeling_qwen3_vl_moe, f"get_vision_{what}")
        setattr(modeling_qwen3_vl_moe, function.__name__, functools.partial(from_the_real_grids, function))
