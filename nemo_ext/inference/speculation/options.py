"""Translates `rollout.speculation` into vLLM's engine arguments, and a request into what the drafter must know of it.

This module does not import vLLM.
"""

import itertools
from typing import Any

from nemo_ext.config.rollout import Rollout
from nemo_ext.inference.engine import Request

# The drafter for siblings takes the place of vLLM's n-gram drafter, which has no model either.
_VLLM_METHODS = {"siblings": "ngram_gpu", "mtp": "mtp"}


def speculation_arguments(rollout: Rollout) -> dict[str, Any]:
    """Returns the keyword arguments of `vllm.LLM` that speculative decoding adds or replaces, if it is on."""
    if rollout.speculation == "none":
        return {}
    config: dict[str, Any] = {
        "method": _VLLM_METHODS[rollout.speculation],
        "num_speculative_tokens": rollout.drafts_for(1),
    }
    if len(schedule := _draft_schedule(rollout)) > 1:
        config["num_speculative_tokens_per_batch_size"] = schedule
    return {
        "speculative_config": config,
        "worker_extension_cls": "nemo_ext.inference.speculation.worker.SpeculatingWorkerExtension",
    }


def _draft_schedule(rollout: Rollout) -> list[tuple[int, int, int]]:
    """Returns the ranges of batch sizes that get equally many drafts, as (smallest, largest, drafts for a sequence)."""
    runs = itertools.groupby(range(1, rollout.max_sequences + 1), rollout.drafts_for)
    return [(sizes[0], sizes[-1], drafts) for drafts, run in runs if (sizes := list(run))]


def drafter_arguments(request: Request) -> dict[str, int]:
    """Returns the `extra_args` of a request's `SamplingParams`, which tell the drafter whose sibling it is."""
    return {"group": request.group, "answer": request.id}
