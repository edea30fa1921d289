"""RL on the policy's own answers."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Example
from nemo_ext.data.stream import Stream
from nemo_ext.errors import UserError
from nemo_ext.experience.agreement import require_the_same_model, unify_prompt_routes
from nemo_ext.experience.answering import Answered, Answerer
from nemo_ext.experience.saved_rollouts import save_rollouts
from nemo_ext.experience.source import Experience, Metrics, batch_metrics
from nemo_ext.experience.stored_groups import restore_groups, store_groups
from nemo_ext.policy.trainer import Trainer
from nemo_ext.threads import Lane
from nemo_ext.trajectory import TrajectoryGroup

_ABANDON_SECONDS = 5
type Batch = tuple[list[TrajectoryGroup], Metrics]


class Rollouts(Experience):
    def __init__(self, recipe: Recipe, stream: Stream, answerer: Answerer, trainer: Trainer) -> None:
        self._recipe, self._stream, self._answerer, self._trainer = recipe, stream, answerer, trainer
        self._gap_is_checked = False

    @abstractmethod
    def _sample(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        """Chooses prompts, has them answered, and returns the groups to train on."""

    def collect(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        groups = self._sample(step, metrics)
        self.hand_back()
        metrics |= batch_metrics(groups, self._stream.dataset) | metrics  # the reward is that of all that was sampled
        if self._recipe.rollout.replay_routes:
            metrics["moe/route_disagreements"] = sum(map(unify_prompt_routes, groups))
        if self._recipe.rollout.save:
            save_rollouts(
                Path(self._recipe.run.dir).expanduser() / "rollouts" / f"step-{step:06}.jsonl", groups, self._recipe
            )
        metrics["train/staleness"] = step - 1 - (groups[0].trajectories[0].weights_version or 0)
        if not self._gap_is_checked and not metrics["train/staleness"]:
            require_the_same_model(groups, self._trainer, self._recipe)
            self._gap_is_checked = True
        return groups

    def validate(self, examples: Sequence[Example]) -> Metrics:
        return self._answerer.validate(examples)

    def refit(self, version: int) -> None:
        self._answerer.generator.refit(version)

    def hand_back(self) -> None:
        self._answerer.generator.hand_back()


class GroupRollouts(Rollouts):
    """Several answers to each prompt, which are each other's baseline.

    With overlap, the next batch is generated while this one is trained on. The refit waits for it, so no batch
    is more than one step stale.
    """

    _running: Future[Batch] | None = None
    _ready: Batch | None = None
    _mistake: UserError | None = None  # met while generating ahead; the step that was training still finishes

    def _sample(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        if self._mistake:
            raise self._mistake
        (groups, about), self._ready = self._ready or self._generate(step), None
        metrics |= about
        self.rows_drawn = self._stream.drawn
        if self._recipe.rollout.overlap:
            self._lane = Lane()
            self._running = self._lane.submit(partial(self._generate_ahead, step + 1))
        return groups

    def await_generation(self) -> None:
        if self._running:
            try:
                self._ready = self._running.result()
            except UserError as mistake:
                self._mistake = mistake
            self._running = None

    def abandon(self) -> None:
        if self._running:
            self._lane.interrupt()
            wait([self._running], _ABANDON_SECONDS)

    def _generate_ahead(self, step: int) -> Batch:
        start = time.perf_counter()
        groups, metrics = self._generate(step)
        return groups, metrics | {"timing/train/overlapped_generation": time.perf_counter() - start}

    def _generate(self, step: int) -> Batch:
        with self._stream.rewinding_on_errors():
            return self._fill_batch(step)

    def _fill_batch(self, step: int) -> Batch:
        metrics: Metrics = {}
        settings, wanted = self._recipe.algorithm, self._recipe.algorithm.prompts_per_step
        answered: list[Answered] = []
        for batch in range(1 + settings.dynamic_sampling):
            answered += self._answerer.answer(
                self._stream.take(wanted), [settings.group_size] * wanted, f"{step}.{batch}"
            )
            if sum(map(_varies, answered)) >= wanted:
                break
        metrics |= self._answerer.describe("train", answered)
        metrics["train/varied_groups"] = sum(map(_varies, answered)) / len(answered)
        if settings.dynamic_sampling:
            metrics["train/generated_batches"] = batch + 1
            answered = list(filter(_varies, answered)) or answered
        return [group for each in answered if (group := each.group()).trajectories][:wanted], metrics

    def state_dict(self) -> dict[str, Any]:
        in_flight = store_groups(self._ready[0]) | {"metrics": self._ready[1]} if self._ready else {}
        return self._stream.state_dict() | {"rows_drawn": self.rows_drawn} | in_flight

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stream.load_state_dict(state)
        self.rows_drawn = state.get("rows_drawn", 0)
        self._ready = (restore_groups(state), state["metrics"]) if "groups" in state else None


def _varies(answered: Answered) -> bool:
    """By the first reward, as in DAPO: a length penalty alone does not make a group informative."""
    return len(np.unique(answered.scores.first[~np.isnan(answered.rewards)])) > 1
