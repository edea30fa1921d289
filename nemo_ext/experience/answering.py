"""Has prompts answered, and each group rewarded as soon as it is finished."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Example
from nemo_ext.experience.source import Metrics, by_source
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.rewards.functions import Problem
from nemo_ext.rewards.health import RewardHealth
from nemo_ext.rewards.pool import Rewards, Scores
from nemo_ext.rollout.engine import Generator, Sampling
from nemo_ext.rollout.episode import Episode
from nemo_ext.rollout.playing import Player
from nemo_ext.trajectory import Trajectory, TrajectoryGroup


@dataclass(frozen=True)
class Answered:
    example: Example
    trajectories: list[Trajectory]
    scores: np.ndarray  # [answers, reward functions]; NaN where one failed
    rewards: np.ndarray  # [answers]: the weighted sum
    failures: Sequence[str] = ()
    episodes: Sequence[Episode] = ()

    def group(self) -> TrajectoryGroup:
        """An answer whose reward failed is left out: it is not known to be wrong."""
        kept = np.flatnonzero(~np.isnan(self.rewards))
        return TrajectoryGroup(
            self.example.sample.id, [self.trajectories[index] for index in kept], self.rewards[kept].tolist()
        )


class Answerer:
    def __init__(
        self, recipe: Recipe, model: Pretrained, player: Player, rewards: Rewards, generator: Generator
    ) -> None:
        self._recipe, self._chat, self.rewards, self.generator = recipe, model.chat, rewards, generator
        self._player, self._health = player, RewardHealth(rewards.names)
        rollout, held_out, ids = recipe.rollout, recipe.validation, (model.stop_ids, model.banned_ids)
        self._training = Sampling(rollout.max_new_tokens, *ids, rollout.temperature)
        self._validation = Sampling(
            held_out.max_new_tokens or rollout.max_new_tokens,
            *ids,
            held_out.temperature,
            held_out.top_p,
            held_out.top_k,
        )

    def answer(
        self, examples: Sequence[Example], counts: Sequence[int], occasion: str, sampling: Sampling | None = None
    ) -> list[Answered]:
        """`counts` says how many answers each prompt gets. Different occasions get different seeds."""
        chosen = sampling or self._training
        pending: dict[int, tuple[list[Episode], Future[Scores]]] = {}

        def reward(index: int, episodes: list[Episode]) -> None:
            sample = examples[index].sample
            problem = Problem(
                sample.id, sample.source, sample.answer, sample.row, sample.as_text(), chosen.max_new_tokens
            )
            pending[index] = episodes, self.rewards.submit(problem, [episode.response() for episode in episodes])

        self._player.play(self.generator, self._chat, examples, counts, occasion, chosen, reward)
        answered = []
        for index, example in enumerate(examples):
            episodes, scores = pending[index][0], pending[index][1].result()
            trajectories, total = [each.trajectory for each in episodes], (scores.values * self.rewards.weights).sum(1)
            answered.append(Answered(example, trajectories, scores.values, total, scores.failures, episodes))
        return answered

    def examine(self, examples: Sequence[Example]) -> list[Answered]:
        return self.answer(examples, [self._recipe.validation.samples] * len(examples), "validation", self._validation)

    def validate(self, examples: Sequence[Example]) -> Metrics:
        answered = self.examine(examples)
        first_scores = [np.nan_to_num(each.scores[:, 0]) for each in answered]
        return self.describe("validation", answered) | by_source("validation/accuracy", examples, first_scores)

    def describe(self, prefix: str, answered: Sequence[Answered]) -> Metrics:
        """The metrics of a whole step or validation. Raises if most of its rewards failed."""
        values = np.concatenate([each.scores for each in answered])
        self._health.check(values, [failure for each in answered for failure in each.failures])
        trajectories = [trajectory for each in answered for trajectory in each.trajectories]
        rewards = np.concatenate([each.rewards for each in answered])
        scores = np.nanmean(values, axis=0)
        metrics = {
            "reward": np.nanmean(rewards),
            "reward_failures": np.isnan(rewards).sum(),
            "truncation_rate": np.mean([trajectory.truncated for trajectory in trajectories]),
            "answer_tokens": np.mean([trajectory.target_count for trajectory in trajectories]),
        } | {f"reward/{name}": score for name, score in zip(self.rewards.names, scores, strict=True)}
        metrics |= self._player.describe([episode for each in answered for episode in each.episodes])
        return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}
