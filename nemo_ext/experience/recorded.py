"""Training on groups that were collected before: by another agent loop, or by one of our runs."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from nemo_ext.config.data import as_sources
from nemo_ext.config.schema import Recipe
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.data.rows import Rows
from nemo_ext.errors import UserError
from nemo_ext.experience.agreement import RecordedGapCheck
from nemo_ext.experience.art import art_group
from nemo_ext.experience.saved_rollouts import restore_group
from nemo_ext.experience.source import Experience, Metrics, batch_metrics
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.policy.trainer import Trainer
from nemo_ext.trajectory import TrajectoryGroup


def to_group(record: Any, name: str, recipe: Recipe, model: Pretrained, finder: ImageFinder) -> TrajectoryGroup:
    """A list of trajectories, or an object that has one under `trajectories`."""
    resizer = model.chat.require_resizer(recipe.data)
    records = record.get("trajectories") if isinstance(record, dict) else record
    if not isinstance(records, list) or not records:
        raise UserError("a group must be a list of trajectories, or an object with one under trajectories")
    try:
        if isinstance(record, dict) and "format_version" in record:
            group = restore_group(record, name, finder, resizer)
        else:
            group = art_group(records, name, recipe, model.chat, functools.cache(lambda at: resizer(finder.open(at))))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, problem['loc'])) or 'a trajectory'}: {problem['msg']}") from None
    for trajectory in group.trajectories:
        ids = trajectory.token_ids
        if ids.max() >= model.shape.vocab or np.isin(ids[trajectory.is_target], model.banned_ids).any():
            raise UserError("a trajectory has a sampled token that this model never samples; is it from another model?")
    return group


class RecordedGroups:
    def __init__(self, path: str, recipe: Recipe, model: Pretrained) -> None:
        self._rows, self._recipe, self._model = (
            Rows(as_sources(path), recipe.data, "messages_and_choices"),
            recipe,
            model,
        )
        self.files: list[Path] = self._rows.files()
        self.fingerprint = self._rows.fingerprint
        self.group(0)

    def __len__(self) -> int:
        return len(self._rows)

    def group(self, index: int) -> TrajectoryGroup:
        with self._rows.record(index) as (record, name, part):
            return to_group(record, name, self._recipe, self._model, part.finder)


class Replay(Experience):
    """Groups in the file's order, round and round."""

    def __init__(self, recipe: Recipe, groups: RecordedGroups, trainer: Trainer) -> None:
        self._groups, self._count = groups, min(recipe.algorithm.prompts_per_step, len(groups))
        self._position, self._gap_check = 0, RecordedGapCheck(trainer, recipe)

    def collect(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        groups = [self._groups.group((self._position + index) % len(self._groups)) for index in range(self._count)]
        self._gap_check.check(groups)
        self._position += self._count
        metrics |= batch_metrics(groups)
        return groups

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
