"""Builds one vLLM rank's model by vLLM's CUDA code path, on meta tensors."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.quantization.online import fp8
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing, meta
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

CACHE_SCALES = ("_q_scale", "_k_scale", "_v_scale")


def join_groups(config):
    """Makes this process the last rank of its replica, with nothing behind its process groups."""
    parallel = config.parallel_config
    tensor, data = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"TP": tensor, "ETP": tensor, "EP": tensor * data, "WORLD": tensor, "DP": data, "PP": 1, "PCP": 1, "DCP": 1}
    for name, size in sizes.items():
        place = {"rank": size - 1, "rank_in_group": size - 1, "is_first_rank": size == 1, "is_last_rank": True}
        setattr(parallel_state, f"_{name}", mock.MagicMock(world_size=size, device_communicator=None, **place))


def build(config, model_config):
    """Returns a model as vLLM's dummy loading leaves it. Only the scales of the KV cache have values."""
    with set_current_vllm_config(config), _CudaAsMeta(), set_default_torch_dtype(model_config.dtype):
        with torch.device("meta"):
            model = initialize_model(config, model_config=model_config)
        for module in model.modules():
            module._buffers.update({name: torch.ones(()) for name in CACHE_SCALES if name in module._buffers})
        get_model_loader(config.load_config).load_weights(model, model_config)
        if model_config.quantization:
            finalize_layerwise_processing(model, model_config)
        process_weights_after_loading(model, model_config, torch.device("meta"))
        current_platform.update_block_size_for_backend(config)
    return model


@contextmanager
def without_kernels():
    """Replaces what cannot run on meta tensors, and yields the mock of vLLM's second quantisation of FP8 weights."""
    map_experts = torch.device("cpu")
    initialise, to_meta_tensor = ExpertMapManager.__init__, meta.to_meta_tensor

    def initialise_with_values(*args, **kwargs):
        with map_experts:
            initialise(*args, **kwargs)

    def to_meta_tensor_with_own_storage(tensor):
        """Gives the copy new storage, as a real tensor's gets. A refit tells tied weights apart by it."""
        copy = to_meta_tensor(tensor)
        copy.data = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return copy

    with ExitStack() as stack:
        for owner, name, replacement in (
            (torch.cuda, "Stream", mock.MagicMock),
            (torch.cuda, "Event", mock.MagicMock),
            (ExpertMapManager, "__init__", initialise_with_values),
            (meta, "to_meta_tensor", to_meta_tensor_with_own_storage),
            (fp8, "per_block_cast_to_fp8", _empty_fp8_blocks),
            (fp8_utils, "deepgemm_post_process_weight_scale_block", lambda ws, **_: ws),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield stack.enter_context(mock.patch.object(fp8_utils, "requant_weight_ue8m0_inplace"))


def _empty_fp8_blocks(weight, block_size, **_):
    blocks = [-(-size // block) for size, block in zip(weight.shape, block_size, strict=True)]
    return weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn), weight.new_empty(blocks, dtype=torch.float32)


class _CudaAsMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if isinstance(kwargs.get("device"), int) or _is_cuda(kwargs.get("device")):
            kwargs["device"] = "meta"
        if function is torch.Tensor.to:
            args = ["meta" if _is_cuda(each) else each for each in args]
        return function(*args, **kwargs)


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")
