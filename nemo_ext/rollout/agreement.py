"""Checks that the sampler and the trainer describe the same tokens with the same model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_ext.core.errors import RunError
from nemo_ext.core.token_columns import WEIGHT_VERSIONS
from nemo_ext.core.trajectory import Trajectory, TrajectoryGroup
from nemo_ext.packing.tree import sort_into_branches
from nemo_ext.rollout.source import Batch, Metrics, Origin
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


def staleness_metrics(step: int, groups: Sequence[TrajectoryGroup]) -> Metrics:
    """Returns the mean and the largest staleness of the tokens that were sampled for a step."""
    staleness = np.concatenate([_staleness(step, group) for group in groups])
    return {"train/staleness": float(staleness.mean()), "train/staleness_max": int(staleness.max())}


def _staleness(step: int, group: TrajectoryGroup) -> np.ndarray:
    """Returns, for each sampled token, how many steps older its weights are than those that the step starts from."""
    return step - 1 - np.concatenate([trajectory.columns[WEIGHT_VERSIONS] for trajectory in group.trajectories])


class GapCheck:
    """Checks, once in a run, that the log-probs which come with the answers are close to the trainer's own.

    A large gap means that the two sides disagree about the tokens, the images or the weights. The check comes before
    the first update, so that no weight moves on a gradient that means nothing.
    """

    def __init__(self, limit: float | None, dtype: str) -> None:
        """`limit` is `rollout.max_logprob_gap`. Without it, the limit follows from the model's `dtype`."""
        self._limit, self._dtype = limit, dtype
        self.passed: set[Origin] = set()  # the kinds of batch that have been checked

    def check(self, step: int, batch: Batch, trainer: Trainer) -> None:
        """Raises RunError if the gap is too large. Does nothing once a batch of the same origin has passed."""
        if batch.origin in self.passed:
            return
        if batch.origin is Origin.SAMPLED:
            fresh = [group for group in batch.groups if not _staleness(step, group).any()]
            self._check_sampled([*fresh, *batch.probes], trainer)
        elif batch.origin is Origin.RECORDED:
            self._check_recorded(batch.groups, trainer)

    def _check_sampled(self, groups: Sequence[TrajectoryGroup], trainer: Trainer) -> None:
        """Checks answers that the engines sampled with the very weights that the trainer holds."""
        if not groups:
            return
        answers, gaps = _gaps(groups, trainer)
        if answers and (diagnosis := diagnose(answers, gaps, self._limit or _DEFAULT_LIMIT[self._dtype])):
            raise RunError(f"the sampler and the trainer do not run the same model. {diagnosis}")
        self.passed.add(Origin.SAMPLED)

    def _check_recorded(self, groups: Sequence[TrajectoryGroup], trainer: Trainer) -> None:
        """Checks another program's answers. The limit is looser, since its sampler may be some steps behind."""
        _, gaps = _gaps([group for group in groups if group.is_foreign], trainer)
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
        self.passed.add(Origin.RECORDED)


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
