"""Checks that the sampler and the trainer describe the same tokens with the same model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.errors import RunError
from nemo_ext.policy.trainer import Trainer
from nemo_ext.trajectory import Trajectory, TrajectoryGroup

_GROUPS_CHECKED = 32
_DEFAULT_LIMIT = {"bfloat16": 0.2, "float32": 0.02}


def unify_prompt_routes(group: TrajectoryGroup) -> int:
    """A shared prompt can take only one route, so all get the first answer's. Returns how many choices differed."""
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


def require_the_same_model(groups: Sequence[TrajectoryGroup], trainer: Trainer, recipe: Recipe) -> None:
    """Run before the first update, so that no weight moves on a gradient that means nothing."""
    answers = [trajectory for group in groups[:_GROUPS_CHECKED] for trajectory in group.trajectories[:2]]
    scored = trainer.logprobs(answers, trainer.distribution)
    gaps = [np.abs(values - answer.sampler_logprobs) for values, answer in zip(scored, answers, strict=True)]
    limit = recipe.rollout.max_logprob_gap or _DEFAULT_LIMIT[recipe.model.dtype]
    if diagnosis := diagnose(answers, gaps, limit):
        raise RunError(f"the sampler and the trainer do not run the same model. {diagnosis}")


def diagnose(answers: Sequence[Trajectory], gaps: Sequence[np.ndarray], limit: float) -> str | None:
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
