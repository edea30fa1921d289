"""Checks that the sampler and the trainer describe the same tokens with the same model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_ext.core.errors import RunError
from nemo_ext.core.trajectory import Trajectory, TrajectoryGroup
from nemo_ext.packing.tree import sort_into_branches
from nemo_ext.trainer.trainer import Trainer

log = logging.getLogger(__name__)

_RECORDED_LIMIT = 6.0  # probabilities that are 400 times off are not those of a stale policy
_GROUPS_CHECKED = 32
_DEFAULT_LIMIT = {"bfloat16": 0.2, "float32": 0.02}


def unify_prompt_routes(group: TrajectoryGroup) -> int:
    """A shared prompt can take only one route, so all get the first answer's. Returns how many choices differed."""
    if group.episodes:
        return _unify_shared_routes(group)
    first = group.trajectories[0]
    assert first.routes is not None
    prompt = slice(int(first.is_target.argmax()))
    disagreements = 0
    for index, trajectory in enumerate(group.trajectories):
        assert trajectory.routes is not None
        if np.array_equal(trajectory.routes[prompt], first.routes[prompt]):
            continue
        disagreements += int((np.sort(trajectory.routes[prompt]) != np.sort(first.routes[prompt])).any(-1).sum())
        routes = np.concatenate([first.routes[prompt], trajectory.routes[prompt.stop :]])
        group.trajectories[index] = replace(trajectory, routes=routes)
    return disagreements


def _unify_shared_routes(group: TrajectoryGroup) -> int:
    """An agent's trajectories have no one prompt. Each takes the routes of what it shares with its neighbour."""
    disagreements, previous = 0, None
    for branch in sort_into_branches(dict(enumerate(group.trajectories)), share=True):
        routes, shared = branch.trajectory.routes, slice(branch.shared)
        assert routes is not None
        if previous is not None and not np.array_equal(routes[shared], previous[shared]):
            disagreements += int((np.sort(routes[shared]) != np.sort(previous[shared])).any(-1).sum())
            routes = np.concatenate([previous[shared], routes[branch.shared :]])
            group.trajectories[branch.member] = replace(branch.trajectory, routes=routes)
        previous = routes
    return disagreements


def require_the_same_model(
    groups: Sequence[TrajectoryGroup], trainer: Trainer, limit: float | None, dtype: str
) -> None:
    """Run before the first update, so that no weight moves on a gradient that means nothing."""
    answers, gaps = _gaps(groups, trainer)
    limit = limit or _DEFAULT_LIMIT[dtype]
    if answers and (diagnosis := diagnose(answers, gaps, limit)):
        raise RunError(f"the sampler and the trainer do not run the same model. {diagnosis}")


class RecordedGapCheck:
    """For groups from another agent loop, whose sampler may rightly be some steps behind the trainer."""

    def __init__(self, trainer: Trainer, limit: float | None) -> None:
        self._trainer, self._limit, self._has_passed = trainer, limit, False

    def check(self, groups: Sequence[TrajectoryGroup]) -> None:
        """Looks at the first batch that has log-probs, before it is trained on."""
        if self._has_passed:
            return
        _, gaps = _gaps([group for group in groups if group.is_foreign], self._trainer)
        if not gaps:
            return
        mean, limit = float(np.concatenate(gaps).mean()), self._limit or _RECORDED_LIMIT
        finding = (
            f"the groups' log-probs differ from the trainer's by {mean:.3g} on average. Were they sampled from this "
            "model, at rollout.temperature, with its chat template and the recipe's pixel limits?"
        )
        if not mean <= limit:
            raise RunError(f"{finding} rollout.max_logprob_gap allows {limit}")
        if mean > (self._limit or _DEFAULT_LIMIT["bfloat16"]):
            log.warning("%s", finding)
        self._has_passed = True


def _gaps(groups: Sequence[TrajectoryGroup], trainer: Trainer) -> tuple[list[Trajectory], list[np.ndarray]]:
    """Some of the answers, each with how far the trainer is from the log-probs that were recorded."""
    answers = []
    for group in groups[:_GROUPS_CHECKED]:
        answers += list(filter(_has_logprobs, group.trajectories))[:2]
    gaps = []
    for values, answer in zip(trainer.logprobs(answers, trainer.distribution), answers, strict=True):
        assert answer.sampler_logprobs is not None
        gaps.append(np.abs(values - answer.sampler_logprobs)[~np.isnan(answer.sampler_logprobs)])
    return answers, gaps


def _has_logprobs(trajectory: Trajectory) -> bool:
    return trajectory.sampler_logprobs is not None and not np.isnan(trajectory.sampler_logprobs).all()


def diagnose(answers: Sequence[Trajectory], gaps: Sequence[np.ndarray], limit: float) -> str | None:
    """Where to look, if the gaps are above the limit."""
    parts = {
        "all tokens": list(gaps),
        "prompts with images": [gap for gap, answer in zip(gaps, answers, strict=True) if answer.images],
        "text-only prompts": [gap for gap, answer in zip(gaps, answers, strict=True) if not answer.images],
        "first tokens": [gap[:1] for gap in gaps],
    }
    means = {name: float(np.concatenate(values).mean()) for name, values in parts.items() if values}
    if max(means.get("prompts with images", 0), means.get("text-only prompts", 0)) <= limit:
        return None
    if means.get("text-only prompts", np.inf) <= limit:
        cause = "Text agrees, so look at the images: the processor's settings, the vision tower or their positions."
    elif means["first tokens"] <= limit:
        cause = "First tokens agree, so look at decoding: the engine's cache type, or positions after the prompt."
    else:
        cause = "Look for rollout.vllm_options that change weights or logits, and for differing library versions."
    figures = ", ".join(f"{mean:.3g} on {name}" for name, mean in means.items())
    return f"Their log-probs differ on average by {figures}; rollout.max_logprob_gap allows {limit}. {cause}"
