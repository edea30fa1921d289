"""Runs and records an episode: one attempt at a prompt, made of the policy's turns and the observations between them.

Token ids are only ever appended, so the trainer sees exactly the tokens that the engine saw.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from nemo_ext.config.tools import Tools
from nemo_ext.core.failures import CodeCall
from nemo_ext.core.routes import join_routes
from nemo_ext.core.trajectory import Completion, Image, ImageSpan, Trajectory, Video
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.chat_template import printable
from nemo_ext.data.limits import MAX_CHARACTERS_PER_TOKEN
from nemo_ext.data.sample import ImageRef, Message, Part, Sample, VideoRef
from nemo_ext.envs.agents.function import Outcome
from nemo_ext.envs.rewards.arguments import Response
from nemo_ext.envs.tools.interface import CallRecord, Content, Environment, EpisodeLost, StepResult
from nemo_ext.envs.tools.pictures import ObservationMedia, PictureSource
from nemo_ext.inference.interface import Inference, Sampling, Seed, Turn

# The limits of the cache of tokenised observations: its entries, and the characters in an entry's key.
_MAX_CACHED_CONTEXTS, _MAX_CACHE_KEY_LENGTH = 1024, 1000


@dataclass(frozen=True)
class EpisodeSettings:
    """The chat encoder, sampling settings and limits shared by all training episodes, or all validation episodes."""

    chat: ChatEncoder
    sampling: Sampling  # its token limit applies to the whole episode, or for an agent to one reply
    tools: Tools
    max_images: int  # in one sequence, including the prompt's
    max_videos: int = 0
    max_tokens: int = 0  # the most tokens in an agent's request and its reply together
    max_replies: int = 0  # the most replies in an agent's episode
    max_total_tokens: int | None = None  # the most tokens in a prompt and all that follows it
    # The cache of tokenised observations. Each has its tokens without the images, and the images' start positions.
    _contexts: dict[str, tuple[Trajectory, list[int]]] = field(default_factory=dict)

    def sampling_for(self, tokens_left: int) -> Sampling:
        """Returns the sampling settings for one turn of an episode that has `tokens_left` tokens left.

        The turn's token limit is `tokens_left`, or `tools.max_turn_tokens` if that is smaller.
        """
        return replace(self.sampling, max_new_tokens=min(tokens_left, self.tools.max_turn_tokens or tokens_left))

    def context_for(self, messages: Sequence[Message], images: Sequence[Image]) -> Trajectory:
        """Tokenises an observation's messages and images, to follow one of the policy's turns.

        Most observations are an image with the same few words, so the ids of short ones are cached by their text and
        image sizes.
        """
        if any(isinstance(image, Video) for image in images):  # not cached, as the ids include the frames' times
            return self.chat.continuation(messages, images)
        shapes = [(image.grid, image.tokens) for image in images]
        key = repr(([(message.role, message.parts) for message in messages], shapes))
        if (known := self._contexts.get(key)) is None:
            context = self.chat.continuation(messages, images)
            if len(key) < _MAX_CACHE_KEY_LENGTH:
                if len(self._contexts) >= _MAX_CACHED_CONTEXTS:
                    self._contexts.clear()
                self._contexts[key] = replace(context, images=()), [span.start for span in context.images]
            return context
        ids, starts = known
        return replace(ids, images=tuple(map(ImageSpan, starts, images)))


@dataclass(frozen=True)
class Transcript:
    """An episode's conversation as the policy saw it: the messages, their images and videos, and the tools' schemas.

    `images` has one entry for each image or video part of the messages, in order.
    """

    messages: Sequence[Message]
    images: Sequence[Image]
    tools: list[Any] | None


class FinishedEpisode(Protocol):
    """The interface of a finished episode, whether the built-in loop (`Episode`) or a user's agent ran it."""

    @property
    def turns(self) -> Sequence[Turn]:
        """The turns that the policy sampled in the episode."""

    @property
    def parts(self) -> list[Completion]:
        """The engine completions that make up all of the episode's turns. A turn has one for each weight version."""

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that the policy sampled in the episode and that carry loss."""

    @property
    def truncated(self) -> bool:
        """Whether the episode was cut off by a limit, such as that on its tokens or turns."""

    @property
    def calls(self) -> Sequence[CallRecord]:
        """The tool calls that the policy made in the episode."""

    @property
    def code_calls(self) -> Sequence[CodeCall]:
        """The calls of tools, of the user's environment or of the user's agent that the episode needed."""

    @property
    def outcome(self) -> Outcome:
        """The reward that the user's agent returned, or its failure. None means that the recipe's rewards score it."""

    def trajectories(self) -> list[Trajectory]:
        """Returns the trajectories to train on: one for each branch of the episode's conversation."""

    def response(self) -> Response:
        """Returns the episode as reward functions see it: its final answer, turns and tool calls."""

    def transcript(self, asked: Sample) -> Transcript:
        """Returns the episode's whole conversation. `asked` is the dataset sample that the model was prompted with."""


class Episode:
    """One attempt at a prompt: the turns that the policy sampled, and the observations between them.

    `run_single_turn` or `run_multi_turn` runs the episode, by calling `take_turn` and `observe`.
    """

    outcome = None  # no agent is involved, so the recipe's rewards always score the episode

    def __init__(self, prompt: Trajectory, rules: EpisodeSettings) -> None:
        self.prompt, self.rules = prompt, rules
        self.turns: list[Turn] = []
        self.calls: list[CallRecord] = []
        self.code_calls: list[CodeCall] = []
        self.answer = ""  # the text that rewards score: the last turn, or the environment's final answer
        self.environment_reward = 0.0
        self.truncated = False
        self._observations: list[Trajectory] = []  # observation i follows turn i
        self._messages: list[Message] = []  # the turns and observations after the prompt, as chat messages

    @property
    def parts(self) -> list[Completion]:
        """The engine completions that make up all of the episode's turns. A turn has one for each weight version."""
        return [part for turn in self.turns for part in turn.parts]

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that the policy has sampled in the episode. All of them carry loss."""
        return sum(len(part.token_ids) for part in self.parts)

    @property
    def tokens_left(self) -> int:
        """The number of tokens left in the episode's budget, which both sampled tokens and observations use up."""
        budget, total = self.rules.sampling.max_new_tokens, self.rules.max_total_tokens
        budget = min(budget, total - len(self.prompt)) if total else budget
        return budget - self.sampled_tokens - sum(map(len, self._observations))

    async def take_turn(self, inference: Inference, seed: Seed) -> Turn:
        """Samples the policy's next turn, records it in the episode, and returns it.

        `seed` is the episode's seed. Each turn after the first derives its own from it.
        """
        if self.turns:
            seed = Seed.of(seed.value, seed.index, len(self.turns))
        history = replace(self._without_routes(), columns={}) if self.turns else self.prompt
        turn = await inference.sample(history, self.rules.sampling_for(self.tokens_left), seed)
        self.turns.append(turn)
        self.truncated = bool(turn.truncated)
        text_ids, chat = turn.token_ids if turn.truncated else turn.token_ids[:-1], self.rules.chat
        self.answer = chat.prefill + chat.tokenizer.decode_array(text_ids)  # the prefill may be an opening <think>
        self._messages.append(Message("assistant", (self.answer,)))
        return turn

    def observe(self, role: str, observations: Sequence[Content]) -> bool:
        """Appends observations, such as tool results, as messages from `role`. Returns whether they fitted.

        Nothing is appended if they would exceed the limit on images or videos, or leave the policy no tokens to reply
        with.
        """
        parts = [part for content in observations for part in content]
        images = [part.image for part in parts if isinstance(part, ObservationMedia)]
        seen = [*(span.image for each in (self.prompt, *self._observations) for span in each.images), *images]
        videos = sum(isinstance(image, Video) for image in seen)
        if len(seen) - videos > self.rules.max_images or videos > self.rules.max_videos:
            return False
        if sum(len(part) for part in parts if isinstance(part, str)) > self.tokens_left * MAX_CHARACTERS_PER_TOKEN:
            return False
        messages = [_message(role, content) for content in observations]
        context = self.rules.context_for(messages, images)
        if len(context) >= self.tokens_left:
            return False
        self._observations.append(context)
        self._messages += messages
        return True

    def trajectory(self) -> Trajectory:
        """Builds the episode's training trajectory: the prompt, the turns, the observations and any MoE expert choices.

        It is built only on demand, because it may copy the expert choices. Until then they are shared with the group's
        other episodes and with the record of sampled turns that checkpoints save.
        """
        joined = join_routes(each for part in self.parts for each in (part.shared_routes, part.routes))
        return replace(self._without_routes(), routes=joined, truncated=self.truncated)

    def trajectories(self) -> list[Trajectory]:
        """Returns a list of the episode's one training trajectory. Only an agent's episode can have several."""
        return [self.trajectory()]

    def transcript(self, asked: Sample) -> Transcript:
        """Returns the whole conversation: the messages of the sample `asked`, and then the turns and observations."""
        images = [span.image for each in (self.prompt, *self._observations) for span in each.images]
        return Transcript([*asked.messages, *self._messages], images, asked.tools)

    def response(self) -> Response:
        """Returns the episode as reward functions see it: its final answer, turns and tool calls."""
        turns = [{"role": message.role, "content": message.text} for message in self._messages]
        pieces = [self.prompt.token_ids[:0]]
        for number, turn in enumerate(self.turns):
            pieces += [part.token_ids for part in turn.parts]
            pieces += [observation.token_ids for observation in self._observations[number : number + 1]]
        token_ids = np.concatenate(pieces)
        calls = [vars(call) for call in self.calls]
        return Response(self.answer, len(token_ids), self.truncated, turns, calls, self.environment_reward, token_ids)

    def _without_routes(self) -> Trajectory:
        """Joins the prompt, turns and observations into a trajectory, without copying the MoE expert choices."""
        trajectory = self.prompt
        for number, turn in enumerate(self.turns):
            for part in turn.parts:
                trajectory = trajectory.extended(replace(part, routes=None, shared_routes=None))
            if number < len(self._observations):
                trajectory = trajectory.followed_by(self._observations[number])
        return trajectory


async def run_single_turn(episode: Episode, inference: Inference, seed: Seed) -> Episode:
    """Runs a single-turn episode, in which the policy answers once, and returns the episode."""
    await episode.take_turn(inference, seed)
    return episode


async def run_multi_turn(
    episode: Episode, inference: Inference, seed: Seed, environment: Environment, pictures: Sequence[PictureSource]
) -> Episode:
    """Runs a multi-turn episode, alternating the policy's turns with steps of an environment or tools, and returns it.

    The episode ends when the environment says that it is done, or is truncated when it runs out of turns or tokens.
    `pictures` are the prompt's images, for tools to work on. If the environment loses its state, a new episode is
    played and returned. That costs little, since a turn with the same history and seed is not sampled again.
    """
    try:
        while True:
            try:
                return await _alternate(episode, inference, seed, environment, list(pictures))
            except EpisodeLost:
                episode = Episode(episode.prompt, episode.rules)
    finally:
        await environment.close()


async def _alternate(
    episode: Episode, inference: Inference, seed: Seed, environment: Environment, pictures: list[PictureSource]
) -> Episode:
    """Alternates the policy's turns with the environment's steps until the episode ends, and returns the episode."""
    rules = episode.rules
    while True:
        turn = await episode.take_turn(inference, seed)
        is_last = len(episode.turns) == rules.tools.max_turns or turn.token_ids[-1] != rules.chat.end_of_turn_id
        result = await environment.step(episode.answer, pictures, is_last)
        episode.calls += result.calls
        episode.code_calls += result.code_calls
        episode.environment_reward += result.reward
        if result.is_done:
            episode.answer = episode.answer if result.answer is None else result.answer
            break
        if is_last or not _add_observations(episode, environment, result, pictures):
            episode.truncated = True
            break
    return episode


def _add_observations(
    episode: Episode, environment: Environment, result: StepResult, pictures: list[PictureSource]
) -> bool:
    """Appends an environment step's observations to the episode, and their images to `pictures` for later tool calls.

    If they do not fit, a short message that says so is appended instead. Returns False if even that does not fit.
    """
    if episode.observe(environment.role, result.observations):
        shown = [part for content in result.observations for part in content if isinstance(part, ObservationMedia)]
        pictures += [part.picture for part in shown if part.picture]
        return True
    for call in result.calls:
        call.failure = call.failure or "no_room"
    return episode.observe(environment.role, [environment.refusal("there is no room for the result; answer now")])


def _message(role: str, content: Content) -> Message:
    """Converts an observation to a chat message, with an empty reference in place of each image or video."""
    parts: list[Part] = []
    for part in content:
        if isinstance(part, str):
            parts.append(printable(part))
        else:
            parts.append(VideoRef(None) if isinstance(part.image, Video) else ImageRef(None))
    return Message(role, tuple(parts))
