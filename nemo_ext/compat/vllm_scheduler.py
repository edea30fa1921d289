"""A subclass of vLLM's scheduler that counts its work.

vLLM takes it through its `scheduler_cls` argument. Importing this module does not import vLLM.
"""

from collections import Counter
from typing import TYPE_CHECKING, Any

NEEDED_BY = {"vllm": "==0.32.*"}

if TYPE_CHECKING:
    _Scheduler = Any
else:
    _Scheduler = object


def new_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """Returns the scheduler that vLLM would choose for its settings, extended by this module's classes."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    return type(base.__name__, (_CountsWork, base), {})(vllm_config=vllm_config, **arguments)


def take_work(llm_engine: Any) -> dict[str, int]:
    """Returns what a vLLM engine's scheduler has counted since the last call, by the names of `Usage`'s fields."""
    scheduler = llm_engine.engine_core.engine_core.scheduler
    work, scheduler.work = scheduler.work, Counter()
    return dict(work)


class _CountsWork(_Scheduler):
    """A mix-in for vLLM's scheduler that counts the tokens that it prefills and samples, and its preemptions.

    vLLM's own statistics leave out what is prefilled again after a preemption.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.work: Counter[str] = Counter()

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        for request_id, tokens in scheduler_output.num_scheduled_tokens.items():
            request = self.requests[request_id]
            # A preempted request prefills its answer so far too. Computing the newest token is decoding.
            end = request.num_prompt_tokens
            if request.num_preemptions:
                end = max(end, request.num_tokens - 1)
            if request.num_computed_tokens < end:
                self.work["prefilled_tokens"] += min(tokens, end - request.num_computed_tokens)
        self.work["preemptions"] += len(scheduler_output.preempted_req_ids)
        super()._update_after_schedule(scheduler_output)

    def _update_request_with_output(
        self, request: Any, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        kept, has_stopped = super()._update_request_with_output(request, new_token_ids, is_stale)
        self.work["tokens"] += len(kept)
        self.work["sequence_iterations"] += 1
        return kept, has_stopped
