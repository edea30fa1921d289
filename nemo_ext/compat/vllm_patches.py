"""What vLLM lacks for training, and where we reach past its public interface. Importing this does not import it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

NEEDED_BY = {"vllm": "==0.32.*"}


def accept_interpreted_triton() -> None:
    """vLLM turns Triton off unless it finds a CPU back end, which the interpreter does not need."""
    import triton.backends

    with mock.patch.dict(triton.backends.backends, cpu=mock.Mock()):
        import vllm.triton_utils  # noqa: F401
    _widen_bf16_in_the_interpreter()


def _widen_bf16_in_the_interpreter() -> None:
    """It computes nonsense from bf16, without an error. So kernels get fp32 copies, which are then copied back."""
    from triton.runtime.interpreter import GridExecutor

    run = GridExecutor.__call__

    def run_widened(self: Any, *args: Any, **kwargs: Any) -> None:
        copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}  # of whole storages, so that views stay views

        def widened(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or value.dtype != torch.bfloat16:
                return value
            storage = value.untyped_storage()
            if storage not in copies:
                whole = value.new_empty(0).set_(storage)
                copies[storage] = whole, whole.float()
            return copies[storage][1].as_strided(value.shape, value.stride(), value.storage_offset())

        run(self, *map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
        for whole, copy in copies.values():
            whole.copy_(copy)

    GridExecutor.__call__ = run_widened


def let_videos_through(model_type: str) -> None:
    """In the engine's own process, before its first prompt."""
    if model_type.startswith(("qwen3_vl", "qwen3_5")):
        from transformers import Qwen3VLProcessor

        # vLLM calls it a second time with a video's placeholder and no video, which transformers 5.23 refuses.
        Qwen3VLProcessor.validate_inputs = lambda *_, **__: None
    elif model_type == "smolvlm":
        from vllm.model_executor.models.smolvlm import SmolVLMProcessingInfo

        SmolVLMProcessingInfo._get_image_feature_grid_size = _tiles_without_resizing


def _tiles_without_resizing(_: Any, *, image_width: int, image_height: int, processor: Any, **__: Any) -> Any:
    """vLLM counts the tiles of a resized image even when told not to resize, so a frame could not stay one tile."""
    own_size = {"size": {"longest_edge": max(image_width, image_height)}, "do_image_splitting": True}
    return processor.image_processor.get_number_of_image_patches(image_height, image_width, own_size)


def abort_with_outputs(llm_engine: Any) -> list[Any]:
    """Ends every request, and returns what each has so far. The in-process engine's own abort discards that."""
    from vllm.v1.engine import FinishReason

    states = llm_engine.output_processor.request_states
    outputs = [state.make_request_output([], None, FinishReason.ABORT, None) for state in states.values()]
    llm_engine.abort_request(list(states), internal=True)
    return outputs


def finish_batches_in_flight(llm_engine: Any) -> None:
    """Asynchronous scheduling leaves one batch running after the last answer, and no cache may be reset under it."""
    while llm_engine.engine_core.engine_core.batch_queue:
        llm_engine.step()


def keep_in_step(llm_engine: Any) -> None:
    """Data-parallel copies meet in every layer, so one with nothing to do must run a dummy batch.

    vLLM's engine process sees to that, and its in-process engine does not.
    """
    core = llm_engine.engine_core.engine_core
    step = core.step_fn

    def step_or_idle() -> tuple[Any, bool]:
        outputs, has_run = step()
        if not has_run:
            core.execute_dummy_batch()
        return outputs, has_run

    core.step_fn = step_or_idle


def add_uneven_cpu_collectives() -> None:
    """Data-parallel copies exchange unequally many tokens, which vLLM can do only between GPUs."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def all_gatherv(self: Any, tensors: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(tensors, list):
            return [all_gatherv(self, tensor, dim, sizes) for tensor in tensors]
        gathered: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(gathered, tensors.clone(), group=self.cpu_group)
        return torch.cat(gathered, dim)

    def reduce_scatterv(self: Any, tensor: Any, dim: int = -1, sizes: list[int] | None = None) -> Any:
        total = tensor.clone()
        torch.distributed.all_reduce(total, group=self.cpu_group)
        return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv


def heed_the_expert_map_on_a_cpu() -> None:
    """Its CPU kernel takes every expert to be on this rank, and with expert parallelism reads past their weights."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def on_local_experts(self: Any, *, topk_ids: Any, topk_weights: Any, expert_map: Any, **others: Any) -> None:
        if expert_map is not None:
            local = expert_map[topk_ids.long()]  # -1 for another rank's
            topk_ids, topk_weights = local.clamp(min=0).to(topk_ids.dtype), topk_weights * (local >= 0)
        apply(self, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **others)

    CPUUnquantizedExperts.apply = on_local_experts


def running_requests(llm_engine: Any) -> int:
    """Those that are being decoded, without those that wait for room in the cache."""
    running, _ = llm_engine.engine_core.engine_core.scheduler.get_request_counts()
    return running


@contextmanager
def as_empty_checkpoint(modules: Collection[Any]) -> Iterator[None]:
    """Within this, the modules' parameters have their checkpoint format, their plain loaders and no values."""
    from vllm.model_executor.model_loader.reload import layerwise

    for module in modules:
        _set_kernel_tensors_aside(module)
        for parameter in module.parameters(recurse=False):
            if hasattr(parameter, "weight_loader"):
                parameter.weight_loader = layerwise._get_original_loader(parameter)
    try:
        yield
    finally:
        for module in modules:
            info = layerwise.get_layerwise_info(module)
            layerwise._place_kernel_tensors(module, info)
            info.reset()


def loadable_elements(parameter: Any) -> int:
    """Those of a parameter that are not padding for a kernel."""
    from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel

    return get_tensor_load_numel(parameter)


def begin_reload(module: Any) -> None:
    """vLLM's own reload takes a whole model, and whole tensors. This starts it for one module, to be filled by hand."""
    from vllm.model_executor.model_loader.reload import layerwise

    layerwise.materialize_layer(module, _set_kernel_tensors_aside(module))


def finish_reload(module: Any, model: Any) -> None:
    """Ends what `begin_reload` began."""
    from vllm.model_executor.model_loader.reload import layerwise

    info = layerwise.get_layerwise_info(module)
    is_on_the_cpu = info.restore_device.type == "cpu"
    layerwise._layerwise_process(module, info)
    if is_on_the_cpu:
        _repack_cpu_weights(module, model)


def _set_kernel_tensors_aside(module: Any) -> Any:
    from vllm.model_executor.model_loader.reload import layerwise

    info = layerwise.get_layerwise_info(module)
    info.kernel_tensors = layerwise.get_layer_params_buffers(module)
    info.kernel_non_persistent_buffers = set(module._non_persistent_buffers_set)
    layerwise.restore_layer_on_meta(module, info)
    return info


def _repack_cpu_weights(module: Any, model: Any) -> None:
    """CPU kernels keep packed copies, which a reload does not renew for experts or for a tied head."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

    if kernel := getattr(getattr(module, "quant_method", None), "moe_kernel", None):
        kernel.fused_experts.process_weights_after_loading(module)
    elif type(module) is VocabParallelEmbedding:
        for head in model.modules():
            if isinstance(head, ParallelLMHead) and head.weight is module.weight:
                head.quant_method.process_weights_after_loading(head)


def clear_deepstack_scratch(model: Any) -> None:
    """Neither parameters nor buffers, so sleep loses them, and a text-only batch reads them without writing."""
    with torch.inference_mode():
        for scratch in getattr(model, "deepstack_input_embeds", None) or ():
            scratch.zero_()
