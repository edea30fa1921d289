"""What vLLM lacks for training, and where we reach past its public interface. Importing this does not import it."""

from typing import Any
from unittest import mock

import torch

NEEDED_BY = {"vllm": "==0.32.*"}


def accept_interpreted_triton() -> None:
    """vLLM turns Triton off unless it finds a CPU back end, which the interpreter does not need."""
    import triton.backends

    with mock.patch.dict(triton.backends.backends, cpu=mock.Mock()):
        import vllm.triton_utils  # noqa: F401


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


def running_requests(llm_engine: Any) -> int:
    """Those that are being decoded, without those that wait for room in the cache."""
    running, _ = llm_engine.engine_core.engine_core.scheduler.get_request_counts()
    return running


def repack_cpu_weights(model: Any) -> None:
    """CPU kernels keep packed copies, which a reload does not renew for experts or for a tied head."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for layer in model.modules():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(layer)
        elif isinstance(layer, ParallelLMHead):
            layer.quant_method.process_weights_after_loading(layer)


def clear_deepstack_scratch(model: Any) -> None:
    """Neither parameters nor buffers, so sleep loses them, and a text-only batch reads them without writing."""
    with torch.inference_mode():
        for scratch in getattr(model, "deepstack_input_embeds", None) or ():
            scratch.zero_()
