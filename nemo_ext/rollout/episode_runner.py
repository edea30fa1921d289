"""Plays a prompt's episodes, and has them rewarded as soon as they have all ended."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from nemo_ext.core.errors import UserError, WorkerFailure
from nemo_ext.core.stored import Store
from nemo_ext.core.trajectory import ImageSpan, TrajectoryGroup
from nemo_ext.data.encoder import Example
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
from nemo_ext.rollout.episode import Episode, Played, Rules, answer_once, converse
from nemo_ext.system.coroutines import all_of, wait_until_done


@dataclass(frozen=True)
class ScoredGroup:
    """A prompt, its episodes and their scores."""

    example: Example
    episodes: Sequence[Played]
    scores: Scores

    @cached_property
    def rewards(self) -> np.ndarray:
        """NaN for an answer whose reward failed."""
        return self.scores.total

    @cached_property
    def varies(self) -> bool:
        """By the first reward, as in DAPO: a length penalty alone does not make a group informative."""
        return len(np.unique(self.scores.first[~np.isnan(self.rewards)])) > 1

    @property
    def oldest_version(self) -> int:
        """Of the weights that sampled any of its tokens."""
        versions = (part.weight_version for episode in self.episodes for part in episode.parts)
        return min(versions, default=sys.maxsize)  # an agent may have failed before it asked

    def group(self) -> TrajectoryGroup:
        """An answer whose reward failed is left out: it is not known to be wrong."""
        kept, sample = np.flatnonzero(~np.isnan(self.rewards)), self.example.sample
        scores = dict(zip(self.scores.names, self.scores.values[kept].T.tolist(), strict=False))
        return group_of(
            sample.id, [self.episodes[index] for index in kept], self.rewards[kept].tolist(), sample.row, scores
        )


def group_of(
    name: str, episodes: Sequence[Played], rewards: Sequence[float], row: dict[str, Any], scores: dict[str, list[float]]
) -> TrajectoryGroup:
    """Each of an episode's trajectories gets its reward."""
    branches = [episode.trajectories() for episode in episodes]
    owners = [number for number, own in enumerate(branches) for _ in own]
    return TrajectoryGroup(
        name,
        [trajectory for own in branches for trajectory in own],
        [rewards[owner] for owner in owners],
        episodes=None if all(isinstance(episode, Episode) for episode in episodes) else owners,
        row=row,
        scores={function: [values[owner] for owner in owners] for function, values in scores.items()},
    )


def with_stored_images(example: Example, store: Store) -> Example:
    """Every turn of an episode names all the images before it. From the store, an engine fetches each only once."""
    spans = tuple(ImageSpan(span.start, span.image.kept_in(store)) for span in example.tokens.images)
    return replace(example, tokens=replace(example.tokens, images=spans))


async def play_group(
    example: Example,
    count: int,
    inference: Inference,
    seed: Seed,
    rules: Rules,
    environments: EnvironmentFactory | None,
) -> list[Episode]:
    """Each episode goes at its own pace, so a slow tool holds up only its own."""
    seeds = [replace(seed, index=index) for index in range(count)]
    if environments is None:
        return await all_of(answer_once(Episode(example.tokens, rules), inference, own) for own in seeds)
    store = environments.pool.store
    prompt = with_stored_images(example, store).tokens
    pictures = [PromptPicture(example.finder, location, store) for location in example.sample.images]
    videos = [StoredVideo(store(Footage(example.finder, video))) for video in example.sample.videos]
    return await all_of(
        converse(Episode(prompt, rules), inference, own, environments.for_episode(example.sample, videos), pictures)
        for own in seeds
    )


@dataclass(frozen=True)
class EpisodeRunner:
    """Turns prompts into scored episodes, under one set of rules."""

    router: Router
    rewards: Rewards
    environments: EnvironmentFactory | None  # None without tools or an environment
    rules: Rules
    agents: Agents | None = None

    @property
    def reward_names(self) -> list[str]:
        """Those of its scores."""
        return [AGENT, *self.rewards.names] if self.agents else self.rewards.names

    async def answer(
        self, example: Example, count: int, seed: Seed, journal: GroupJournal | None = None, is_urgent: bool = False
    ) -> ScoredGroup:
        """A group of so many episodes, with their scores."""
        episodes = await self.play(example, count, seed, journal, is_urgent)
        return ScoredGroup(example, episodes, await self.score(example, episodes, is_urgent))

    async def play(
        self, example: Example, count: int, seed: Seed, journal: GroupJournal | None = None, is_urgent: bool = False
    ) -> Sequence[Played]:
        """The first half of `answer`."""
        inference = self.router.open_group(journal, is_urgent)
        if self.agents:
            return await self.agents.play_group(example, count, inference, seed, self.rules)
        try:
            return await play_group(example, count, inference, seed, self.rules, self.environments)
        except WorkerFailure as failure:  # a tool worker's; the loop may not ask for this group for many steps
            self.router.fail(failure)
            raise

    async def score(self, example: Example, episodes: Sequence[Played], is_urgent: bool = False) -> Scores:
        """The second half. The recipe's rewards score the episodes for which no agent has returned one."""
        if not self.agents:
            return await self._by_the_recipe(example, episodes, is_urgent)
        others = self.rewards.empty_scores()
        if unscored := [episode for episode in episodes if episode.outcome is None]:
            try:
                self.rewards.require_arguments(example.sample)
            except UserError as error:
                raise UserError(f"the agent returned no reward on {example.sample.id}, and {error}") from None
            others = await self._by_the_recipe(example, unscored, is_urgent)
        outcomes = [
            f"the agent failed on {example.sample.id}: {each.reason}" if isinstance(each, AgentFailure) else each
            for each in (episode.outcome for episode in episodes)
        ]
        return Scores.with_agent_rewards(outcomes, others)

    async def _by_the_recipe(self, example: Example, episodes: Sequence[Played], is_urgent: bool) -> Scores:
        pictures = partial(pictures_of, [span.image for span in example.tokens.images])
        problem = Problem.of(example.sample, self.rules.sampling.max_new_tokens, pictures)
        scoring = self.rewards.submit(problem, [episode.response() for episode in episodes], is_urgent)
        await wait_until_done(scoring)
        return scoring.result()
