"""Generation with vLLM."""

import time
from typing import Any
from unittest import mock

import numpy as np
import PIL.Image

from nemo_ext.config.schema import Recipe
from nemo_ext.errors import RunError
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.rollout.engine import Request
from nemo_ext.rollout.vllm_options import Nodes, vllm_arguments
from nemo_ext.trajectory import Completion

_REPORT_SECONDS = 0.5  # between round trips, which take finished requests and bring new ones but stall decoding


class VllmEngine:
    def __init__(self, recipe: Recipe, nodes: Nodes | None = None) -> None:
        if recipe.rollout.replay_routes and not recipe.cluster.has_gpus:
            _accept_interpreted_triton()
        import vllm

        self._model = Pretrained(recipe.model.path)
        self._llm = vllm.LLM(**vllm_arguments(recipe, self._model, nodes or Nodes()))
        self._rpc("expect_buckets", self._model.buckets(recipe), self._model.expert_tensors)
        self._open: dict[str, Request] = {}
        self._version = -1
        if recipe.takes_turns:
            self.sleep()

    def advance(self, requests: list[Request]) -> dict[int, list[Completion]]:
        if self._llm.llm_engine.is_sleeping():
            raise RunError("vLLM was asked to generate while asleep")  # it would wait for ever
        deadline = time.monotonic() + _REPORT_SECONDS
        for request in requests:
            self._open[str(request.id)] = request
            self._llm.llm_engine.add_request(str(request.id), self._prompt(request), sampling_params(request))
        finished: dict[int, list[Completion]] = {}
        while self._open and time.monotonic() < deadline:
            for output in self._llm.llm_engine.step():
                if output.finished:
                    request = self._open.pop(output.request_id)
                    finished[request.id] = self._completions(request, output)
        # Asynchronous scheduling leaves one batch in flight after the last answer, and no cache may be reset under it.
        while not self._open and self._llm.llm_engine.engine_core.engine_core.batch_queue:
            self._llm.llm_engine.step()
        return finished

    def sleep(self) -> None:
        self._llm.sleep(level=2)  # drops the weights too: a refit always follows

    def wake_up(self, part: str) -> None:
        self._llm.wake_up(tags=[part])

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._rpc("init_weight_transfer_engine", init_info)

    def start_weight_update(self) -> None:
        self._rpc("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._rpc("update_weights", update_info)

    def finish_weight_update(self) -> None:
        self._rpc("finish_weight_update")

    def commit(self, version: int, checksums: list[int]) -> None:
        for problem in filter(None, self._rpc("refit_problem", checksums)):
            raise RunError(problem)
        if not self._llm.reset_prefix_cache():
            raise RunError("vLLM could not reset its prefix cache after a refit")
        self._llm.llm_engine.reset_encoder_cache()  # or images keep the old tower's features
        self._llm.reset_mm_cache()
        self._version = version

    def _rpc(self, method: str, *args: Any) -> list[Any]:
        return self._llm.collective_rpc(method, args=args)

    def _prompt(self, request: Request) -> Any:
        # vLLM expands each placeholder itself, and would expand an expanded prompt again.
        ids = request.prompt.token_ids.tolist()
        for span in reversed(request.prompt.images):
            ids[span.start : span.stop] = [self._model.family.image_token_id]
        prompt: dict[str, Any] = {"prompt_token_ids": ids}
        if images := [span.image for span in request.prompt.images]:
            prompt["multi_modal_data"] = {"image": [PIL.Image.fromarray(image.pixels) for image in images]}
            prompt["multi_modal_uuids"] = {"image": [image.key for image in images]}
        return self._llm.llm_engine.renderer.render_cmpl([prompt])[0]

    def _completions(self, request: Request, output: Any) -> list[Completion]:
        if not np.array_equal(output.prompt_token_ids, request.prompt.token_ids):
            raise RunError(
                f"vLLM made a different prompt ({len(output.prompt_token_ids)} tokens) from the trainer's "
                f"({len(request.prompt)} tokens): the two do not agree on the size of its images"
            )
        completions = []
        for answer in sorted(output.outputs, key=lambda answer: answer.index):
            if answer.finish_reason not in ("stop", "length"):
                raise RunError(f"vLLM ended an answer with the reason {answer.finish_reason}")
            ids = np.array(answer.token_ids, np.int64)
            logprobs = np.array(
                [answer.logprobs.logprobs[start] for start in answer.logprobs.start_indices], np.float32
            )
            truncated = ids[-1] not in request.sampling.stop_ids
            completions.append(Completion(ids, logprobs, truncated, self._version, answer.routed_experts))
        return completions * (request.answers // len(completions))


class VllmFollower:
    """A replica's workers on its second and later nodes. They take their orders from the first."""

    def __init__(self, recipe: Recipe, nodes: Nodes) -> None:
        from vllm import EngineArgs
        from vllm.v1.executor.multiproc_executor import MultiprocExecutor

        arguments = EngineArgs(**vllm_arguments(recipe, Pretrained(recipe.model.path), nodes))
        self._executor = MultiprocExecutor(arguments.create_engine_config(headless=True), monitor_workers=False)


def sampling_params(request: Request) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = request.sampling
    return SamplingParams(
        n=request.answers if sampling.temperature else 1,  # vLLM refuses to repeat a greedy answer
        seed=request.seed >> 1,  # vLLM adds each answer's index to it
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        stop_token_ids=list(sampling.stop_ids),
        ignore_eos=True,  # our stop ids alone decide
        logit_bias=dict.fromkeys(sampling.banned_ids, -np.inf),
        logprobs=0,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _accept_interpreted_triton() -> None:
    """vLLM turns Triton off unless it finds a CPU back end, which the interpreter does not need."""
    import triton.backends

    with mock.patch.dict(triton.backends.backends, cpu=mock.Mock()):
        import vllm.triton_utils  # noqa: F401
