"""Prompt selection and advantages for SPO (Single-stream Policy Optimization).

SPO samples one answer to each prompt. Its baseline is a running estimate of that prompt's expected reward, or value.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nemo_ext.algorithms.advantages import standardized
from nemo_ext.algorithms.tracker import ValueTracker
from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Completion, Trajectory
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import Example
from nemo_ext.inference.interface import Seed
from nemo_ext.rollout.episode_runner import EpisodeRunner
from nemo_ext.rollout.prompts import Prompts
from nemo_ext.rollout.scored_group import ScoredGroup
from nemo_ext.rollout.source import Batch
from nemo_ext.system.coroutines import all_of, in_thread
from nemo_ext.trainer.trainer import Trainer


class SpoPrompts(Prompts):
    """Draws prompts for SPO, favouring those with uncertain outcomes, and computes advantages from each prompt's value.

    A prompt is identified by its dataset row, so two rows that differ only in their images are tracked separately.
    """

    def __init__(self, dataset: Dataset, runner: EpisodeRunner, settings: AlgorithmSettings, seed: int) -> None:
        super().__init__(dataset)
        if len(dataset.rows.weights) > 1:
            raise UserError("SPO draws prompts by its own priorities, so the sources in data.train cannot have weights")
        self._runner, self._settings, self._seed = runner, settings, seed
        self._prompts_used = 0
        self.tracker = ValueTracker(len(dataset))
        # By row: the token ids of the prompt's last answer, and the trainer's log-probs of them at the time.
        self._previous: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def rows_used(self) -> int:
        """The number of prompts trained on, scaled up to allow for the rows found to be unusable, for `run.epochs`."""
        return self._prompts_used * len(self.dataset) // self._usable_rows

    @property
    def _usable_rows(self) -> int:
        return len(self.dataset) - len(self.dataset.set_aside | self.dataset.skipped)

    def use(self, places: Sequence[int]) -> None:
        super().use(places)
        self._prompts_used += len(places)

    def reorderable(self, max_rows: float, most_in_flight: int) -> int:
        if self._usable_rows < most_in_flight:  # a row may be in flight twice, and a batch must not have both
            return 0
        return math.ceil(min(max_rows * self._usable_rows / len(self.dataset) - self._prompts_used, most_in_flight))

    async def prepare(self, examples: Sequence[Example], seed_label: str) -> None:
        """Estimates the expected reward of each prompt that has never been trained on, by sampling and scoring answers.

        Each gets `algorithm.spo_first_samples` answers, which are not trained on.
        """
        if not (count := self._settings.spo_first_samples):
            return
        new = [example for example in examples if example.index not in self._previous]
        estimates = await all_of(
            self._runner.answer(example, count, Seed.of(self._seed, f"{seed_label}.first", index))
            for index, example in enumerate(new)
        )
        for first in self._runner.failure_rule.apply(estimates):
            # In asynchronous RL, an earlier draw of the same prompt may have been trained on meanwhile.
            if first.example.index not in self._previous and len(successes := self._successes(first)):
                self.tracker.start(first.example.index, successes)

    def learn_from(self, batch: Batch, trainer: Trainer) -> None:
        """Sets each answer's advantage from its reward minus its prompt's estimated value, and updates that estimate.

        The advantages are standardised over the batch. SPO's metrics are added to the batch's.
        """
        scored = batch.scored
        prompts = np.array([each.example.index for each in scored])
        rewards, values = np.concatenate([self._successes(each) for each in scored]), self.tracker.value(prompts)
        drifts = self._drifts(scored, [group.trajectories[0] for group in batch.groups], trainer)
        self.tracker.update(prompts, rewards, drifts)
        batch.metrics |= {
            "spo/value": values.mean(),
            "spo/drift": drifts.mean(),
            "spo/prompts_seen": len(self._previous),
        }
        for group, advantage in zip(batch.groups, standardized(rewards - values, self._settings).tolist(), strict=True):
            group.advantages = [np.array(advantage)]

    async def _draw_new(self, step: int, count: int, restored_rows: Sequence[int]) -> list[Example]:
        return await in_thread(self._most_uncertain, step, count, list(self._in_flight), restored_rows)

    def _most_uncertain(
        self, step: int, count: int, in_flight: Sequence[int], restored_rows: Sequence[int]
    ) -> list[Example]:
        """Draws `count` prompts at random, favouring those whose outcome is least certain.

        The rows in `restored_rows` are never drawn. A prompt that is in flight (drawn, but not yet trained on) is drawn
        again only when no other is left.
        """
        order = self.tracker.priority_order(np.random.default_rng([self._seed, step]))
        order = order[~np.isin(order, restored_rows)]
        is_in_flight = np.isin(order, in_flight)
        examples: list[Example] = []
        for row in np.concatenate([order[~is_in_flight], order[is_in_flight]]):
            if len(examples) == count:
                break
            if example := self.dataset.example(int(row)):
                examples.append(example)
        return examples

    def _successes(self, scored: ScoredGroup) -> np.ndarray:
        """Returns a group's rewards scaled to the range 0 to 1, without the answers that are left out.

        Each is divided by the highest possible reward and clipped, because SPO estimates a prompt's expected reward by
        counting successes.
        """
        most = scored.scores.most
        shares = scored.rewards / np.where(most > 0, most, 1)
        return shares[~np.isnan(shares)].clip(0, 1)

    def _drifts(
        self, scored: Sequence[ScoredGroup], trajectories: Sequence[Trajectory], trainer: Trainer
    ) -> np.ndarray:
        """Returns how far the policy has drifted on each prompt, and stores the new answers for the next measurement.

        The drift is the mean absolute change in the trainer's log-probs of the prompt's previous answer. It is 0 for a
        prompt that has no previous answer.
        """
        again = [index for index, each in enumerate(scored) if each.example.index in self._previous]
        earlier = [self._previous[scored[index].example.index] for index in again]
        rescored: list[Trajectory] = [
            scored[index].example.tokens.extended(Completion(ids, logprobs, False, -1))
            for index, (ids, logprobs) in zip(again, earlier, strict=True)
        ]
        # The trainer scores the new answers too. With the sampler's log-probs, the gap would be mistaken for drift.
        latest = [replace(trajectory, routes=None) for trajectory in trajectories]
        groups = [*range(len(latest)), *again]
        all_logprobs = trainer.logprobs([*latest, *rescored], trainer.distribution, groups)
        drifts = np.zeros(len(scored))
        for index, (_, before), now in zip(again, earlier, all_logprobs[len(latest) :], strict=True):
            drifts[index] = np.abs(now - before).mean()
        for each, trajectory, logprobs in zip(scored, latest, all_logprobs, strict=False):
            # Keep only the first turn, since later turns depend on observations, which are not kept.
            start, stop = trajectory.runs()[1]
            ids = trajectory.token_ids[start:stop].astype(np.int32)
            self._previous[each.example.index] = ids, logprobs[: len(ids)].copy()
        return drifts

    def state_dict(self) -> dict[str, Any]:
        answers = list(self._previous.values())
        return super().state_dict() | {
            "prompts_used": self._prompts_used,
            "counts": self.tracker.counts.copy(),
            "prompts": np.array(list(self._previous), np.int64),
            "lengths": np.array([len(ids) for ids, _ in answers], np.int64),
            "token_ids": np.concatenate([np.empty(0, np.int32), *(ids for ids, _ in answers)]),
            "logprobs": np.concatenate([np.empty(0, np.float32), *(logprobs for _, logprobs in answers)]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.tracker.counts, self._prompts_used = state["counts"], state.get("prompts_used", 0)
        ids, logprobs = (np.split(state[name], state["lengths"].cumsum()) for name in ("token_ids", "logprobs"))
        self._previous = dict(zip(state["prompts"].tolist(), zip(ids, logprobs, strict=True), strict=False))
