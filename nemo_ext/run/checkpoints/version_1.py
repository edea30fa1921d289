"""Converts the part of a checkpoint in format version 1 that later versions store differently.

That part is the batch that `rollout.overlap` had sampled ahead. Version 1 holds it as finished, scored groups. Later
versions hold only its prompts' rows and the tokens sampled so far.
"""

from typing import Any

import numpy as np

from nemo_ext.core.token_columns import SAMPLER_LOGPROBS, WEIGHT_VERSIONS
from nemo_ext.core.trajectory import Image, ImageSpan, Trajectory, TrajectoryGroup
from nemo_ext.rollout.source import Batch, Origin


def read_version_1_batch(state: dict[str, Any]) -> Batch | None:
    """Returns the batch that a version 1 checkpoint had sampled for the next step, or None if `state` holds none."""
    if "groups" not in state:
        return None
    groups = []
    for number, group in enumerate(state["groups"]):
        described = enumerate(group["trajectories"])
        trajectories = [_trajectory(state, f"{number}.{index}", each) for index, each in described]
        groups.append(TrajectoryGroup(group["sample"], trajectories, group["rewards"]))
    return Batch(groups, state["metrics"], Origin.SAMPLED)


def _trajectory(state: dict[str, Any], prefix: str, described: dict[str, Any]) -> Trajectory:
    """Rebuilds one trajectory from its JSON description and the checkpoint's arrays whose keys start with `prefix`."""
    spans = tuple(
        ImageSpan(start, Image(key, state[key], tuple(grid), state.get(f"{key}.layout")))
        for start, key, grid in described["images"]
    )
    logprobs = state[f"{prefix}.sampler_logprobs"]
    columns = {SAMPLER_LOGPROBS: logprobs, WEIGHT_VERSIONS: np.full(len(logprobs), described["version"], np.int32)}
    token_ids, is_target = state[f"{prefix}.token_ids"], state[f"{prefix}.is_target"]
    return Trajectory(token_ids, is_target, spans, columns, state.get(f"{prefix}.routes"), described["truncated"])
