"""Looks for the settings with which a recipe fits and runs fastest. It changes only how the work is done."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nemo_ext.config.schema import Recipe
from nemo_ext.core.errors import UserError
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.plan.memory import estimate_memory, teacher_is_too_large
from nemo_ext.plan.step_time import estimate_step

_POWERS = (1, 2, 4, 8, 16, 32)
_HEADROOM = 0.95  # of a GPU's memory, since real experts are not evenly loaded
_WORTH_A_CHANGE = 0.01  # of the step's time, for each override
_LEAST_GAIN = 0.05

type _Changes = dict[str, dict[str, Any]]  # by section and key


@dataclass(frozen=True)
class Proposal:
    """Overrides with which the recipe fits, and the step's estimated time with them."""

    overrides: list[str]
    step_seconds: float
    peak_bytes: int
    recipe: Recipe

    @property
    def cost(self) -> float:
        """Among about equally fast ones, that with the fewest changes is best."""
        return self.step_seconds * (1 + _WORTH_A_CHANGE * len(self.overrides))


def propose(recipe: Recipe, model: Pretrained) -> list[Proposal]:
    """For a recipe that does not fit: those on the fewest nodes that work, fastest first."""
    if not recipe.cluster.has_gpus or teacher_is_too_large(recipe):
        return []
    for factor in _POWERS:
        start = _with(recipe, {"cluster": {"nodes": recipe.cluster.nodes * factor}, "rollout": {"tensor": None}})
        for context in dict.fromkeys((recipe.parallel.context, *_POWERS[:3])):
            if found := _Search(recipe, model).best_from(_with(start, {"parallel": {"context": context}})):
                return found
    return []


def faster(recipe: Recipe, model: Pretrained) -> list[Proposal]:
    """For a recipe that fits: those that are clearly faster on the same GPUs, fastest first."""
    if not recipe.cluster.has_gpus:
        return []
    limit = (1 - _LEAST_GAIN) * estimate_step(recipe, model).seconds
    return [each for each in _Search(recipe, model).best_from(recipe) if each.step_seconds < limit]


class _Search:
    """Varies the trainer, the replicas and the split between them in turn, each from the best so far."""

    def __init__(self, recipe: Recipe, model: Pretrained) -> None:
        self._original, self._model = recipe, model
        self._found: dict[tuple[str, ...], Proposal | None] = {}

    def best_from(self, start: Recipe) -> list[Proposal]:
        self._try(start)
        turns: list[Callable[[Recipe], Iterator[_Changes]]] = [_trainers, _replicas, _splits]
        if start.engine and start.rollout.placement == "separate":
            turns += [_trainers, _splits]
        for vary in turns:
            for changes in vary(start):
                self._try(_with(start, changes))
            if not (ranked := self._ranked()):
                return []
            start = ranked[0].recipe
        return ranked

    def _ranked(self) -> list[Proposal]:
        return sorted(filter(None, self._found.values()), key=lambda each: each.cost)

    def _try(self, candidate: Recipe) -> None:
        overrides = tuple(_overrides(self._original, candidate))
        if overrides in self._found:
            return
        self._found[overrides] = None
        with suppress(UserError):
            memory = estimate_memory(candidate, self._model)
            if memory.fits and memory.peak < _HEADROOM * candidate.cluster.gpu_memory_gb * 1e9:
                seconds = estimate_step(candidate, self._model).seconds
                self._found[overrides] = Proposal(list(overrides), seconds, memory.peak, candidate)


def _trainers(recipe: Recipe) -> Iterator[_Changes]:
    tensors = [size for size in _POWERS if size <= recipe.cluster.gpus_per_node]
    for tensor, pipeline, virtual, expert in itertools.product(tensors, _POWERS[:5], _POWERS[:3], _POWERS):
        if (virtual > 1 and pipeline == 1) or (expert == 1 and recipe.parallel.dispatcher == "deepep"):
            continue
        parallel = {"tensor": tensor, "pipeline": pipeline, "virtual_stages": virtual, "expert": expert}
        stage_layers = "balanced" if pipeline > 1 else None
        for recompute, offload in itertools.product((False, ["attention", "mlp"], True), (0.0, 1.0)):
            train = {"recompute": recompute, "optimizer_offload": offload}
            yield {"parallel": parallel | {"stage_layers": stage_layers}, "train": train}


def _replicas(recipe: Recipe) -> Iterator[_Changes]:
    if recipe.engine == "vllm" and recipe.rollout.replicas is None:
        for tensor in _POWERS:
            yield {"rollout": {"tensor": tensor}}


def _splits(recipe: Recipe) -> Iterator[_Changes]:
    cluster = recipe.cluster
    if recipe.engine and recipe.rollout.placement == "separate" and recipe.rollout.replicas is None:
        step = cluster.gpus_per_node if cluster.nodes > 1 else 1
        for gpus in range(step, cluster.nodes * cluster.gpus_per_node, step):
            yield {"rollout": {"gpus": gpus}}


def _with(recipe: Recipe, changes: _Changes) -> Recipe:
    for section, values in changes.items():
        recipe = recipe.changed(section, **values)
    return recipe


def _overrides(original: Recipe, changed: Recipe) -> Iterator[str]:
    for section in ("cluster", "parallel", "train", "rollout"):
        before = getattr(original, section)
        for key, value in getattr(changed, section):
            if value != getattr(before, key):
                text = json.dumps(value, separators=(",", ":")).replace('"', "")
                yield f"{section}.{key}={text}"
