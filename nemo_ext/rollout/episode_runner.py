"""Runs the episodes of one prompt's group, and scores them as soon as they have all finished."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from nemo_ext.core.errors import UserError, WorkerFailure
from nemo_ext.core.stored import Store
from nemo_ext.core.trajectory import ImageSpan, TrajectoryGroup
from nemo_ext.data.encoder import Example
from nemo_ext.data.sample import Sample
from nemo_ext.envs.agents.function import AgentFailure
from nemo_ext.envs.rewards.arguments import Problem, pictures_of
from nemo_ext.envs.rewards.pool import Rewards
from nemo_ext.envs.rewards.scores import AGENT, Scores
from nemo_ext.envs.tools.environments import EnvironmentFactory
from nemo_ext.envs.tools.footage import Footage
from nemo_ext.envs.tools.pictures import PromptPicture, StoredVideo
from nemo_ext.inference.group_inference import GroupJournal
from nemo_ext.inference.interface import Inference, Seed
from nemo_ext.inference.router import Router
from nemo_ext.rollout.endpoint.agents import Agents
from nemo_ext.rollout.episode import Episode, EpisodeSettings, FinishedEpisode, run_multi_turn, run_single_turn
from nemo_ext.system.coroutines import all_of, wait_until_done


@dataclass(frozen=True)
class ScoredGroup:
    """One prompt, the finished episodes that answer it, and the scores that the reward functions gave them."""

    example: Example
    episodes: Sequence[FinishedEpisode]
    scores: Scores

    @cached_property
    def rewards(self) -> np.ndarray:
        """Each episode's total reward, or NaN where a reward function failed."""
        return self.scores.total

    @cached_property
    def rewards_vary(self) -> bool:
        """Whether the group's episodes got different scores from the first task reward.

        Dynamic sampling keeps only such groups. As in DAPO, only that function counts, since a length penalty
        alone does not make a group informative.
        """
        return len(np.unique(self.scores.first[~np.isnan(self.rewards)])) > 1

    @property
    def oldest_version(self) -> int:
        """The oldest version of the weights that sampled any of the group's tokens."""
        versions = (part.weight_version for episode in self.episodes for part in episode.parts)
        return min(versions, default=sys.maxsize)  # an agent may have failed before its first request

    def group(self) -> TrajectoryGroup:
        """Returns the episodes as a `TrajectoryGroup` to train on.

        An episode whose reward failed is left out, because it is not known to be wrong.
        """
        kept, sample = np.flatnonzero(~np.isnan(self.rewards)), self.example.sample
        scores = dict(zip(self.scores.names, self.scores.values[kept].T.tolist(), strict=False))
        return group_of(
            sample.id, [self.episodes[index] for index in kept], self.rewards[kept].tolist(), sample, scores
        )


def group_of(
    name: str,
    episodes: Sequence[FinishedEpisode],
    rewards: Sequence[float],
    sample: Sample | None,
    scores: dict[str, list[float]],
) -> TrajectoryGroup:
    """Builds a `TrajectoryGroup` from finished episodes, their rewards, and their scores by reward function.

    If an episode has several trajectories, each of them gets the episode's reward and scores. `sample` is None for
    episodes that an outside program played, which answer no row.
    """
    branches = [episode.trajectories() for episode in episodes]
    owners = [number for number, own in enumerate(branches) for _ in own]
    return TrajectoryGroup(
        name,
        [trajectory for own in branches for trajectory in own],
        [rewards[owner] for owner in owners],
        episodes=None if all(isinstance(episode, Episode) for episode in episodes) else owners,
        row=sample.row if sample else {},
        source=sample.source if sample else None,
        answer=sample.answer if sample else None,
        scores={function: [values[owner] for owner in owners] for function, values in scores.items()},
    )


def with_stored_images(example: Example, store: Store) -> Example:
    """Returns the example with the pixels of its images moved into the object store.

    Every turn's request includes all the earlier images of its episode. When they are in the store, an engine fetches
    each only once.
    """
    spans = tuple(ImageSpan(span.start, span.image.stored_in(store)) for span in example.tokens.images)
    return replace(example, tokens=replace(example.tokens, images=spans))


async def play_group(
    example: Example,
    count: int,
    inference: Inference,
    seed: Seed,
    rules: EpisodeSettings,
    environments: EnvironmentFactory | None,
) -> list[Episode]:
    """Runs `count` episodes of one prompt concurrently, with tools or an environment if given, and returns them.

    The episodes do not wait for each other between turns, so a slow tool call delays only its own episode.
    """
    seeds = [replace(seed, index=index) for index in range(count)]
    if environments is None:
        return await all_of(run_single_turn(Episode(example.tokens, rules), inference, own) for own in seeds)
    store = environments.pool.store
    prompt = with_stored_images(example, store).tokens
    pictures = [PromptPicture(example.finder, location, store) for location in example.sample.images]
    videos = [StoredVideo(store(Footage(example.finder, video))) for video in example.sample.videos]
    return await all_of(
        run_multi_turn(
            Episode(prompt, rules), inference, own, environments.for_episode(example.sample, videos), pictures
        )
        for own in seeds
    )


@dataclass(frozen=True)
class EpisodeRunner:
    """Runs a group of episodes for a prompt on the inference replicas, and scores them with the reward functions.

    Training and validation each have a runner, with their own sampling settings in `rules`.
    """

    router: Router
    rewards: Rewards
    environments: EnvironmentFactory | None  # None without tools or an environment
    rules: EpisodeSettings
    agents: Agents | None = None  # runs the user's agent; None if the recipe has none

    @property
    def reward_names(self) -> list[str]:
        """The names of the scores that each answer gets: the user's agent, if any, and then each reward function."""
        return [AGENT, *self.rewards.names] if self.agents else self.rewards.names

    async def answer(
        self, example: Example, count: int, seed: Seed, journal: GroupJournal | None = None, is_urgent: bool = False
    ) -> ScoredGroup:
        """Runs `count` episodes of a prompt, scores them, and returns the scored group.

        `journal` records the sampled turns for checkpoints to save, and supplies any that it already holds. An urgent
        group does not queue behind other groups for the replicas or the reward workers.
        """
        episodes = await self.play(example, count, seed, journal, is_urgent)
        return ScoredGroup(example, episodes, await self.score(example, episodes, is_urgent))

    async def play(
        self, example: Example, count: int, seed: Seed, journal: GroupJournal | None = None, is_urgent: bool = False
    ) -> Sequence[FinishedEpisode]:
        """Runs `count` episodes of a prompt, through the user's agent if there is one, and returns them unscored."""
        inference = self.router.open_group(journal, is_urgent)
        if self.agents:
            return await self.agents.play_group(example, count, inference, seed, self.rules)
        try:
            return await play_group(example, count, inference, seed, self.rules, self.environments)
        except WorkerFailure as failure:
            # A tool worker failed. Fail all groups now, since the loop may not await this one for many steps.
            self.router.fail(failure)
            raise

    async def score(self, example: Example, episodes: Sequence[FinishedEpisode], is_urgent: bool = False) -> Scores:
        """Returns the scores of a prompt's finished episodes.

        A reward that the user's agent returned is used as it is. The recipe's reward functions score the episodes that
        have neither such a reward nor an agent's failure.
        """
        if not self.agents:
            return await self._score_with_rewards(example, episodes, is_urgent)
        others = self.rewards.empty_scores()
        if unscored := [episode for episode in episodes if episode.outcome is None]:
            try:
                self.rewards.require_arguments(example.sample)
            except UserError as error:
                raise UserError(f"the agent returned no reward on {example.sample.id}, and {error}") from None
            others = await self._score_with_rewards(example, unscored, is_urgent)
        outcomes = [
            f"the agent failed on {example.sample.id}: {each.reason}" if isinstance(each, AgentFailure) else each
            for each in (episode.outcome for episode in episodes)
        ]
        return Scores.with_agent_rewards(outcomes, others)

    async def _score_with_rewards(
        self, example: Example, episodes: Sequence[FinishedEpisode], is_urgent: bool
    ) -> Scores:
        """Scores episodes with the recipe's reward functions, which run in the reward worker processes."""
        pictures = partial(pictures_of, [span.image for span in example.tokens.images])
        problem = Problem.of(example.sample, self.rules.sampling.max_new_tokens, pictures)
        scoring = self.rewards.submit(problem, [episode.response() for episode in episodes], is_urgent)
        await wait_until_done(scoring)
        return scoring.result()
