"""Has prompts answered, and each group rewarded as soon as it is finished."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Example
from nemo_ext.experience.source import Metrics, by_source
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.rewards.arguments import Problem
from nemo_ext.rewards.health import RewardHealth, failure_rates
from nemo_ext.rewards.pool import Rewards
from nemo_ext.rewards.score import GAVE_UP_KEY
from nemo_ext.rewards.scores import Scores
from nemo_ext.rollout.engine import Generator, Sampling
from nemo_ext.rollout.episode import Episode
from nemo_ext.rollout.playing import Player
from nemo_ext.trajectory import Trajectory, TrajectoryGroup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answered:
    """A prompt, its answers and their scores."""

    example: Example
    trajectories: list[Trajectory]
    scores: Scores
    episodes: Sequence[Episode] = ()

    @cached_property
    def rewards(self) -> np.ndarray:
        """NaN for an answer whose reward failed."""
        return self.scores.total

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
        self._player, self._health = player, RewardHealth(rewards.names, recipe.faults)
        self._scores_are_accuracies = True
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
            problem = Problem.of(examples[index].sample, chosen.max_new_tokens)
            pending[index] = episodes, self.rewards.submit(problem, [episode.response() for episode in episodes])

        self.rewards.hangs.forget()
        self._player.play(self.generator, self._chat, examples, counts, occasion, chosen, reward)
        answered = []
        for index, example in enumerate(examples):
            episodes, scores = pending[index][0], pending[index][1].result()
            answered.append(Answered(example, [each.trajectory for each in episodes], scores, episodes))
        return answered

    def examine(self, examples: Sequence[Example]) -> list[Answered]:
        return self.answer(examples, [self._recipe.validation.samples] * len(examples), "validation", self._validation)

    def validate(self, examples: Sequence[Example]) -> Metrics:
        """The metrics of the held-out rows."""
        answered = self.examine(examples)
        metrics = self.describe("validation", answered)
        metrics |= by_source("validation/score", examples, [np.nan_to_num(each.scores.first) for each in answered])
        if (accuracies := self.accuracies(answered)) is not None:
            metrics |= by_source("validation/accuracy", examples, list(accuracies))
        return metrics

    def accuracies(self, answered: Sequence[Answered]) -> np.ndarray | None:
        """[rows, samples]. None once the first reward has scored outside 0 to 1 without saying what is right."""
        accuracies = np.stack([each.scores.accuracy for each in answered])
        if self._scores_are_accuracies and not 0 <= accuracies.min() <= accuracies.max() <= 1:
            self._scores_are_accuracies = False
            log.info("The first reward scores outside 0 to 1 and returns no acc, so no accuracy is reported")
        return accuracies if self._scores_are_accuracies else None

    def describe(self, prefix: str, answered: Sequence[Answered]) -> Metrics:
        """The metrics of a whole step or validation. Raises if too many of its rewards failed."""
        batch = [(each.example.sample.source, each.scores) for each in answered]
        self._health.check(prefix, batch)
        trajectories = [trajectory for each in answered for trajectory in each.trajectories]
        rewards = np.concatenate([each.rewards for each in answered])
        metrics = {
            "reward": np.nanmean(rewards),
            "reward_failures": np.isnan(rewards).sum(),
            "reward_failure_rate": np.isnan(rewards).mean(),
            "truncation_rate": np.mean([trajectory.truncated for trajectory in trajectories]),
            "answer_tokens": np.mean([trajectory.target_count for trajectory in trajectories]),
        }
        metrics |= {f"reward_failure_rate/{source}": rate for source, rate in failure_rates(batch).items()}
        metrics |= self._by_function([each.scores for each in answered])
        metrics |= self._player.describe([episode for each in answered for episode in each.episodes])
        return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}

    def _by_function(self, groups: Sequence[Scores]) -> Metrics:
        """The mean of each function, and of each further figure that it returned."""
        columns = defaultdict(list)
        for scores in groups:
            named = dict(zip(self.rewards.names, scores.values.T, strict=True))
            for name, values in (named | scores.details_by_name(self.rewards.names)).items():
                columns[name].append(values)
        metrics = {"rewards_given_up": 0.0}
        for name, parts in columns.items():
            values = np.concatenate(parts)
            if name.endswith(f"/{GAVE_UP_KEY}"):
                metrics["rewards_given_up"] += np.nansum(values)
            elif not np.isnan(values).all():
                metrics[f"reward/{name}"] = np.nanmean(values)
        return metrics
