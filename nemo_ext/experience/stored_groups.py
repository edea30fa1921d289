"""Sampled groups as arrays, so that a checkpoint can hold a batch that is still to be trained on."""

from collections.abc import Sequence
from typing import Any

from nemo_ext.trajectory import Image, ImageSpan, Trajectory, TrajectoryGroup

_ARRAYS = ("token_ids", "is_target", "sampler_logprobs", "routes")


def store_groups(groups: Sequence[TrajectoryGroup]) -> dict[str, Any]:
    state: dict[str, Any] = {"groups": []}
    for number, group in enumerate(groups):
        described = []
        for index, each in enumerate(group.trajectories):
            arrays = {f"{number}.{index}.{name}": getattr(each, name) for name in _ARRAYS}
            arrays |= {span.image.key: span.image.pixels for span in each.images}
            arrays |= {f"{span.image.key}.layout": span.image.layout for span in each.images}
            # A copy is contiguous, which safetensors takes for granted.
            state |= {key: array.copy() for key, array in arrays.items() if array is not None and key not in state}
            spans = [(int(span.start), span.image.key, span.image.grid) for span in each.images]
            described.append({"images": spans, "truncated": bool(each.truncated), "version": each.weights_version})
        state["groups"].append({"sample": group.sample_id, "rewards": group.rewards, "trajectories": described})
    return state


def restore_groups(state: dict[str, Any]) -> list[TrajectoryGroup]:
    def trajectory(prefix: str, stored: dict[str, Any]) -> Trajectory:
        ids, is_target, logprobs, routes = (state.get(f"{prefix}.{name}") for name in _ARRAYS)
        assert ids is not None and is_target is not None
        spans = tuple(
            ImageSpan(start, Image(key, state[key], tuple(grid), state.get(f"{key}.layout")))
            for start, key, grid in stored["images"]
        )
        return Trajectory(ids, is_target, spans, logprobs, routes, stored["truncated"], stored["version"])

    return [
        TrajectoryGroup(
            group["sample"],
            [trajectory(f"{number}.{index}", each) for index, each in enumerate(group["trajectories"])],
            group["rewards"],
        )
        for number, group in enumerate(state["groups"])
    ]
