"""Searches for overrides that make a recipe fit in memory, or run faster, according to the estimates.

Only settings that affect how the work is done are varied: parallel sizes, recomputation, optimizer offload and the use
of GPUs and nodes. The algorithm and the batch stay the same.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nemo_ext.config.schema import Recipe
from nemo_ext.core.errors import UserError
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.plan.memory import MemoryEstimate, estimate_memory, teacher_is_too_large
from nemo_ext.plan.step_time import estimate_step

_POWERS = (1, 2, 4, 8, 16, 32)
_MAX_MEMORY_FRACTION = 0.95  # proposals leave some GPU memory spare, since real experts are unevenly loaded
_PENALTY_PER_OVERRIDE = 0.01  # as a fraction of the step time
_MIN_GAIN = 0.05  # the fraction of the step time that a faster proposal must save

type _Changes = dict[str, dict[str, Any]]  # new values for a recipe, by section and then key


@dataclass(frozen=True)
class Proposal:
    """Suggested `key=value` overrides with which a recipe fits in memory, and the estimated step time and memory."""

    overrides: list[str]
    step_seconds: float
    peak_bytes: int  # on the fullest GPU
    recipe: Recipe  # with the overrides applied

    @property
    def cost(self) -> float:
        """The score that ranks suggested recipe changes, lowest first: the step time plus a small penalty per override.

        Of proposals that are about equally fast, the one with the fewest changes therefore wins.
        """
        return self.step_seconds * (1 + _PENALTY_PER_OVERRIDE * len(self.overrides))


def propose(recipe: Recipe, model: Pretrained, may_add_nodes: bool = True) -> list[Proposal]:
    """Returns sets of overrides that make a recipe fit in memory, fastest first, for a recipe that does not fit.

    With `may_add_nodes`, the number of nodes is doubled until something fits, and all the proposals use that number.
    The list is empty if nothing fits, if the cluster has no GPUs, or if the teacher alone is too large for a GPU.
    """
    if not recipe.cluster.has_gpus or teacher_is_too_large(recipe):
        return []
    for factor in _POWERS if may_add_nodes else (1,):
        start = _with(recipe, {"cluster": {"nodes": recipe.cluster.nodes * factor}, "rollout": {"tensor": None}})
        for context in dict.fromkeys((recipe.parallel.context, *_POWERS[:3])):
            if found := _Search(recipe, model).best_from(_with(start, {"parallel": {"context": context}})):
                return found
    return []


def faster(recipe: Recipe, model: Pretrained) -> list[Proposal]:
    """Returns sets of overrides that cut a recipe's estimated step time by over 5% on the same GPUs, fastest first.

    The recipe should fit in memory already. The list is empty if the cluster has no GPUs.
    """
    if not recipe.cluster.has_gpus:
        return []
    limit = (1 - _MIN_GAIN) * estimate_step(recipe, model).seconds
    return [each for each in _Search(recipe, model).best_from(recipe) if each.step_seconds < limit]


def has_room(recipe: Recipe, memory: MemoryEstimate) -> bool:
    """Whether a recipe fits, by its memory estimate, with as much GPU memory to spare as a proposal must leave."""
    return memory.fits and memory.peak < _MAX_MEMORY_FRACTION * recipe.cluster.gpu_memory_gb * 1e9


class _Search:
    """A coordinate-descent search for the fastest settings that fit in memory.

    The search varies the trainer's settings, the inference replicas' tensor-parallel size, and the split of GPUs
    between training and generation, one after another. Each round starts from the best recipe so far.
    """

    def __init__(self, recipe: Recipe, model: Pretrained) -> None:
        self._original, self._model = recipe, model
        self._found: dict[tuple[str, ...], Proposal | None] = {}

    def best_from(self, start: Recipe) -> list[Proposal]:
        """Varies the recipe `start` in search of a faster step. Returns the variants that fit in memory, best first."""
        self._try(start)
        rounds: list[Callable[[Recipe], Iterator[_Changes]]] = [
            _trainer_candidates,
            _replica_candidates,
            _gpu_split_candidates,
        ]
        if start.engine and start.rollout.placement == "separate":
            rounds += [_trainer_candidates, _gpu_split_candidates]
        for vary in rounds:
            for changes in vary(start):
                self._try(_with(start, changes))
            if not (ranked := self._ranked()):
                return []
            start = ranked[0].recipe
        return ranked

    def _ranked(self) -> list[Proposal]:
        return sorted(filter(None, self._found.values()), key=lambda each: each.cost)

    def _try(self, candidate: Recipe) -> None:
        """Estimates a new candidate recipe's memory and step time, and keeps it as a result if it is valid and fits."""
        overrides = tuple(_overrides(self._original, candidate))
        if overrides in self._found:
            return
        self._found[overrides] = None
        with suppress(UserError):
            memory = estimate_memory(candidate, self._model)
            if has_room(candidate, memory):
                seconds = estimate_step(candidate, self._model).seconds
                self._found[overrides] = Proposal(list(overrides), seconds, memory.peak, candidate)


def _trainer_candidates(recipe: Recipe) -> Iterator[_Changes]:
    """Yields the combinations of the trainer's parallel sizes, recomputation and optimizer offload to try."""
    tensors = [size for size in _POWERS if size <= recipe.cluster.gpus_per_node]
    for tensor, pipeline, virtual, expert in itertools.product(tensors, _POWERS[:5], _POWERS[:3], _POWERS):
        if (virtual > 1 and pipeline == 1) or (expert == 1 and recipe.parallel.dispatcher == "deepep"):
            continue
        parallel = {"tensor": tensor, "pipeline": pipeline, "virtual_stages": virtual, "expert": expert}
        stage_layers = "balanced" if pipeline > 1 else None
        for recompute, offload in itertools.product((False, ["attention", "mlp"], True), (0.0, 1.0)):
            train = {"recompute": recompute, "optimizer_offload": offload}
            yield {"parallel": parallel | {"stage_layers": stage_layers}, "train": train}


def _replica_candidates(recipe: Recipe) -> Iterator[_Changes]:
    """Yields the tensor-parallel sizes to try for vLLM, unless the recipe fixes the number of replicas."""
    if recipe.engine == "vllm" and recipe.rollout.replicas is None:
        for tensor in _POWERS:
            yield {"rollout": {"tensor": tensor}}


def _gpu_split_candidates(recipe: Recipe) -> Iterator[_Changes]:
    """Yields the numbers of GPUs to try for generation, if it has separate GPUs and no fixed number of replicas."""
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
    """Yields the `section.key=value` overrides that turn the recipe `original` into `changed`."""
    for section in ("cluster", "parallel", "train", "rollout"):
        before = getattr(original, section)
        for key, value in getattr(changed, section):
            if value != getattr(before, key):
                text = json.dumps(value, separators=(",", ":")).replace('"', "")
                yield f"{section}.{key}={text}"
