"""SPO: one answer to each prompt, against a running estimate of that prompt's value."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nemo_ext.algorithms.advantages import standardized
from nemo_ext.algorithms.tracker import ValueTracker
from nemo_ext.data.dataset import Example
from nemo_ext.errors import UserError
from nemo_ext.experience.answering import Answered
from nemo_ext.experience.rollouts import Rollouts
from nemo_ext.experience.source import Metrics
from nemo_ext.trajectory import Completion, Trajectory, TrajectoryGroup


class SingleStream(Rollouts):
    """A prompt's identity is its row, so two rows that differ only in their pictures are tracked apart."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        if len(self._stream.dataset.rows.weights) > 1:
            raise UserError("SPO draws prompts by its own priorities, so the sources in data.train cannot have weights")
        self.tracker = ValueTracker(len(self._stream.dataset))
        self._previous: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # each prompt's last answer, and its log-probs

    def _sample(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        settings, examples = self._recipe.algorithm, self._draw(step)
        if settings.spo_first_samples and (new := [each for each in examples if each.index not in self._previous]):
            for first in self._answerer.answer(new, [settings.spo_first_samples] * len(new), f"{step}.first"):
                if len(successes := self._successes(first)):
                    self.tracker.start(first.example.index, successes)
        answered = self._answerer.answer(examples, [1] * len(examples), str(step))
        metrics |= self._answerer.describe("train", answered)
        answered = [each for each in answered if len(self._successes(each))]
        self.hand_back()

        prompts = np.array([each.example.index for each in answered])
        rewards, values = np.concatenate([self._successes(each) for each in answered]), self.tracker.value(prompts)
        drifts = self._drifts(answered)
        self.tracker.update(prompts, rewards, drifts)
        metrics |= {"spo/value": values.mean(), "spo/drift": drifts.mean(), "spo/prompts_seen": len(self._previous)}
        advantages = standardized(rewards - values, settings).tolist()
        return [
            replace(each.group(), advantages=[advantage]) for each, advantage in zip(answered, advantages, strict=True)
        ]

    def _draw(self, step: int) -> list[Example]:
        examples: list[Example] = []
        for index in self.tracker.priority_order(np.random.default_rng([self._recipe.run.seed, step])):
            if len(examples) == self._recipe.algorithm.prompts_per_step:
                break
            if example := self._stream.dataset.example(int(index)):
                examples.append(example)
        return examples

    def _successes(self, answered: Answered) -> np.ndarray:
        """Rewards as shares of the most that the weights allow, since the tracker counts successes."""
        most = answered.scores.most
        shares = answered.rewards / np.where(most > 0, most, 1)
        return shares[~np.isnan(shares)].clip(0, 1)

    def _drifts(self, answered: Sequence[Answered]) -> np.ndarray:
        """How far the policy has moved on each prompt's previous answer. Also remembers the new answers."""
        again = [index for index, each in enumerate(answered) if each.example.index in self._previous]
        earlier = [self._previous[answered[index].example.index] for index in again]
        rescored: list[Trajectory] = [
            answered[index].example.tokens.extended(Completion(ids, logprobs, False, -1))
            for index, (ids, logprobs) in zip(again, earlier, strict=True)
        ]
        # The trainer scores both, or the sampler-trainer gap would pass for drift.
        latest = [replace(each.trajectories[0], routes=None) for each in answered]
        groups = [*range(len(latest)), *again]
        scored = self._trainer.logprobs([*latest, *rescored], self._trainer.distribution, groups)
        drifts = np.zeros(len(answered))
        for index, (_, before), now in zip(again, earlier, scored[len(latest) :], strict=True):
            drifts[index] = np.abs(now - before).mean()
        for each, trajectory, logprobs in zip(answered, latest, scored, strict=False):
            start, stop = trajectory.runs()[1]  # the first turn: later ones follow observations, which are not kept
            ids = trajectory.token_ids[start:stop].astype(np.int32)
            self._previous[each.example.index] = ids, logprobs[: len(ids)].copy()
        return drifts

    def state_dict(self) -> dict[str, Any]:
        answers = list(self._previous.values())
        return {
            "counts": self.tracker.counts,
            "prompts": np.array(list(self._previous), np.int64),
            "lengths": np.array([len(ids) for ids, _ in answers], np.int64),
            "token_ids": np.concatenate([np.empty(0, np.int32), *(ids for ids, _ in answers)]),
            "logprobs": np.concatenate([np.empty(0, np.float32), *(logprobs for _, logprobs in answers)]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tracker.counts = state["counts"]
        ids, logprobs = (np.split(state[name], state["lengths"].cumsum()) for name in ("token_ids", "logprobs"))
        self._previous = dict(zip(state["prompts"].tolist(), zip(ids, logprobs, strict=True), strict=False))
