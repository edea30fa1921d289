"""Plays a prompt's episodes, and has them rewarded as soon as they have all ended."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from nemo_ext.coroutines import all_of, settled
from nemo_ext.data.dataset import Example
from nemo_ext.envs.rewards.arguments import Problem, pictures_of
from nemo_ext.envs.rewards.pool import Rewards
from nemo_ext.envs.rewards.scores import Scores
from nemo_ext.envs.tools.footage import Footage
from nemo_ext.envs.tools.pictures import KeptVideo, PromptPicture
from nemo_ext.envs.tools.reactors import Reactors
from nemo_ext.errors import WorkerFailure
from nemo_ext.inference.group_inference import GroupJournal
from nemo_ext.inference.interface import Inference, Seed
from nemo_ext.inference.router import Router
from nemo_ext.rollout.episode import Episode, Rules, answer_once, converse
from nemo_ext.stored import Store
from nemo_ext.trajectory import ImageSpan, TrajectoryGroup


@dataclass(frozen=True)
class Answered:
    """A prompt, its episodes and their scores."""

    example: Example
    episodes: Sequence[Episode]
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
        return min(part.weight_version for episode in self.episodes for part in episode.parts)

    def group(self) -> TrajectoryGroup:
        """An answer whose reward failed is left out: it is not known to be wrong."""
        kept = np.flatnonzero(~np.isnan(self.rewards))
        trajectories = [self.episodes[index].trajectory() for index in kept]
        sample, scores = (
            self.example.sample,
            dict(zip(self.scores.names, self.scores.values[kept].T.tolist(), strict=False)),
        )
        return TrajectoryGroup(sample.id, trajectories, self.rewards[kept].tolist(), row=sample.row, scores=scores)


def with_stored_images(example: Example, store: Store) -> Example:
    """Every turn of an episode names all the images before it. From the store, an engine fetches each only once."""
    spans = tuple(ImageSpan(span.start, span.image.kept_in(store)) for span in example.tokens.images)
    return replace(example, tokens=replace(example.tokens, images=spans))


async def play_group(
    example: Example, count: int, inference: Inference, seed: Seed, rules: Rules, reactors: Reactors | None
) -> list[Episode]:
    """Each episode goes at its own pace, so a slow tool holds up only its own."""
    seeds = [replace(seed, index=index) for index in range(count)]
    if reactors is None:
        return await all_of(answer_once(Episode(example.tokens, rules), inference, own) for own in seeds)
    store = reactors.pool.store
    prompt = with_stored_images(example, store).tokens
    pictures = [PromptPicture(example.finder, location, store) for location in example.sample.images]
    videos = [KeptVideo(store(Footage(example.finder, video))) for video in example.sample.videos]
    return await all_of(
        converse(Episode(prompt, rules), inference, own, reactors.for_episode(example.sample, videos), pictures)
        for own in seeds
    )


@dataclass(frozen=True)
class Answerer:
    """Turns prompts into scored episodes, under one set of rules."""

    router: Router
    rewards: Rewards
    reactors: Reactors | None  # None without tools or an environment
    rules: Rules

    async def answer(
        self, example: Example, count: int, seed: Seed, journal: GroupJournal | None = None, is_urgent: bool = False
    ) -> Answered:
        """A group of so many episodes."""
        inference = self.router.open_group(journal, is_urgent)
        try:
            episodes = await play_group(example, count, inference, seed, self.rules, self.reactors)
        except WorkerFailure as failure:  # a tool worker's; the loop may not ask for this group for many steps
            self.router.fail(failure)
            raise
        pictures = partial(pictures_of, [span.image for span in example.tokens.images])
        problem = Problem.of(example.sample, self.rules.sampling.max_new_tokens, pictures)
        scoring = self.rewards.submit(problem, [episode.response() for episode in episodes], is_urgent)
        await settled(scoring)
        return Answered(example, episodes, scoring.result())
