"""One attempt at a prompt: the policy's turns, and the observations between them. Ids are only ever appended."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from nemo_ext.config.tools import Tools
from nemo_ext.core.trajectory import Completion, Image, ImageSpan, Trajectory, Video
from nemo_ext.data.chat import ChatEncoder, printable
from nemo_ext.data.limits import MAX_CHARACTERS_PER_TOKEN
from nemo_ext.data.sample import ImageRef, Message, Part, Sample, VideoRef
from nemo_ext.envs.agents.function import Outcome
from nemo_ext.envs.rewards.arguments import Response
from nemo_ext.envs.tools.interface import CallRecord, Content, Environment, StepResult
from nemo_ext.envs.tools.pictures import ObservationMedia, PictureSource
from nemo_ext.inference.interface import Inference, Sampling, Seed, Turn

_MOST_REMEMBERED, _LONGEST_REMEMBERED = 1024, 1000  # observations; characters


@dataclass(frozen=True)
class Rules:
    """What all episodes of training, or of validation, have in common."""

    chat: ChatEncoder
    sampling: Sampling  # its limit is the whole episode's, or for an agent one reply's
    tools: Tools
    max_images: int
    max_videos: int = 0
    max_tokens: int = 0  # of an agent's request with its reply
    max_replies: int = 0  # in an agent's episode
    _contexts: dict[str, tuple[Trajectory, list[int]]] = field(default_factory=dict)  # with their images' places

    def sampling_for(self, room: int) -> Sampling:
        """For one turn, with so many of the episode's tokens left."""
        return replace(self.sampling, max_new_tokens=min(room, self.tools.max_turn_tokens or room))

    def context_for(self, messages: Sequence[Message], images: Sequence[Image]) -> Trajectory:
        """The ids of an observation. Most are a picture in the same few words, so those are remembered."""
        if any(isinstance(image, Video) for image in images):  # their times are among the ids
            return self.chat.continuation(messages, images)
        shapes = [(image.grid, image.tokens) for image in images]
        key = repr(([(message.role, message.parts) for message in messages], shapes))
        if (known := self._contexts.get(key)) is None:
            context = self.chat.continuation(messages, images)
            if len(key) < _LONGEST_REMEMBERED:
                if len(self._contexts) >= _MOST_REMEMBERED:
                    self._contexts.clear()
                self._contexts[key] = replace(context, images=()), [span.start for span in context.images]
            return context
        ids, starts = known
        return replace(ids, images=tuple(map(ImageSpan, starts, images)))


@dataclass(frozen=True)
class Transcript:
    """A conversation as the policy saw it. Its images and videos belong to the messages' places for them, in order."""

    messages: Sequence[Message]
    images: Sequence[Image]
    tools: list[Any] | None


class Played(Protocol):
    """An episode that has ended, whoever has played it."""

    @property
    def turns(self) -> Sequence[Turn]:
        """The policy's."""

    @property
    def parts(self) -> list[Completion]:
        """All that was sampled."""

    @property
    def sampled_tokens(self) -> int:
        """Those that carry loss."""

    @property
    def truncated(self) -> bool:
        """Whether a limit ended it."""

    @property
    def calls(self) -> Sequence[CallRecord]:
        """Of tools."""

    @property
    def outcome(self) -> Outcome:
        """What its agent returned, or why that failed. With None, the recipe's rewards score it."""

    def trajectories(self) -> list[Trajectory]:
        """What is trained on."""

    def response(self) -> Response:
        """As rewards see it."""

    def transcript(self, asked: Sample) -> Transcript:
        """`asked` is its row, as the model was asked."""


class Episode:
    """Its record. The coroutines below play it."""

    outcome = None

    def __init__(self, prompt: Trajectory, rules: Rules) -> None:
        self.prompt, self.rules = prompt, rules
        self.turns: list[Turn] = []
        self.calls: list[CallRecord] = []
        self.answer = ""  # what the rewards judge
        self.environment_reward = 0.0
        self.truncated = False
        self._observations: list[Trajectory] = []  # each follows the turn of its number
        self._messages: list[Message] = []

    @property
    def parts(self) -> list[Completion]:
        """All that was sampled."""
        return [part for turn in self.turns for part in turn.parts]

    @property
    def sampled_tokens(self) -> int:
        """Those that carry loss."""
        return sum(len(part.token_ids) for part in self.parts)

    @property
    def room(self) -> int:
        """The tokens that may still follow."""
        return self.rules.sampling.max_new_tokens - self.sampled_tokens - sum(map(len, self._observations))

    async def take_turn(self, inference: Inference, seed: Seed) -> Turn:
        """Samples the policy's next turn. The seed is the episode's."""
        if self.turns:
            seed = Seed.of(seed.value, seed.index, len(self.turns))
        history = replace(self._without_routes(), columns={}) if self.turns else self.prompt
        turn = await inference.sample(history, self.rules.sampling_for(self.room), seed)
        self.turns.append(turn)
        self.truncated = bool(turn.truncated)
        spoken, chat = turn.token_ids if turn.truncated else turn.token_ids[:-1], self.rules.chat
        self.answer = chat.prefill + chat.tokenizer.decode(spoken.tolist())  # a template may have opened <think>
        self._messages.append(Message("assistant", (self.answer,)))
        return turn

    def observe(self, role: str, observations: Sequence[Content]) -> bool:
        """Tokens and images are added together or not at all, and only if the policy can still reply."""
        parts = [part for content in observations for part in content]
        images = [part.image for part in parts if isinstance(part, ObservationMedia)]
        seen = [*(span.image for each in (self.prompt, *self._observations) for span in each.images), *images]
        videos = sum(isinstance(image, Video) for image in seen)
        if len(seen) - videos > self.rules.max_images or videos > self.rules.max_videos:
            return False
        if sum(len(part) for part in parts if isinstance(part, str)) > self.room * MAX_CHARACTERS_PER_TOKEN:
            return False
        messages = [_message(role, content) for content in observations]
        context = self.rules.context_for(messages, images)
        if len(context) >= self.room:
            return False
        self._observations.append(context)
        self._messages += messages
        return True

    def trajectory(self) -> Trajectory:
        """Built only when it is needed, since it copies the routes, which siblings and the journal share."""
        routes = [each for part in self.parts for each in (part.shared_routes, part.routes) if each is not None]
        joined = np.concatenate(routes) if routes else None
        return replace(self._without_routes(), routes=joined, truncated=self.truncated)

    def trajectories(self) -> list[Trajectory]:
        """It never branches."""
        return [self.trajectory()]

    def transcript(self, asked: Sample) -> Transcript:
        """The prompt, and all that followed."""
        images = [span.image for each in (self.prompt, *self._observations) for span in each.images]
        return Transcript([*asked.messages, *self._messages], images, asked.tools)

    def response(self) -> Response:
        """As rewards see it."""
        turns = [{"role": message.role, "content": message.text} for message in self._messages]
        token_ids = self._without_routes().token_ids[len(self.prompt) :]
        calls = [vars(call) for call in self.calls]
        return Response(self.answer, len(token_ids), self.truncated, turns, calls, self.environment_reward, token_ids)

    def _without_routes(self) -> Trajectory:
        trajectory = self.prompt
        for number, turn in enumerate(self.turns):
            for part in turn.parts:
                trajectory = trajectory.extended(replace(part, routes=None, shared_routes=None))
            if number < len(self._observations):
                trajectory = trajectory.followed_by(self._observations[number])
        return trajectory


async def answer_once(episode: Episode, inference: Inference, seed: Seed) -> Episode:
    """An episode of one turn."""
    await episode.take_turn(inference, seed)
    return episode


async def converse(
    episode: Episode, inference: Inference, seed: Seed, environment: Environment, pictures: Sequence[PictureSource]
) -> Episode:
    """An episode with tools or an environment. `pictures` are the prompt's."""
    rules, pictures = episode.rules, list(pictures)
    while True:
        turn = await episode.take_turn(inference, seed)
        is_last = len(episode.turns) == rules.tools.max_turns or turn.token_ids[-1] != rules.chat.end_of_turn_id
        result = await environment.step(episode.answer, pictures, is_last)
        episode.calls += result.calls
        episode.environment_reward += result.reward
        if result.is_done:
            episode.answer = episode.answer if result.answer is None else result.answer
            break
        if is_last or not _show(episode, environment, result, pictures):
            episode.truncated = True
            break
    environment.close()
    return episode


def _show(episode: Episode, environment: Environment, result: StepResult, pictures: list[PictureSource]) -> bool:
    """Adds the observations and their pictures, or else word that they do not fit. False if even that does not."""
    if episode.observe(environment.role, result.observations):
        shown = [part for content in result.observations for part in content if isinstance(part, ObservationMedia)]
        pictures += [part.picture for part in shown if part.picture]
        return True
    for call in result.calls:
        call.failure = call.failure or "no_room"
    return episode.observe(environment.role, [environment.refusal("there is no room for the result; answer now")])


def _message(role: str, content: Content) -> Message:
    parts: list[Part] = []
    for part in content:
        if isinstance(part, str):
            parts.append(printable(part))
        else:
            parts.append(VideoRef(None) if isinstance(part.image, Video) else ImageRef(None))
    return Message(role, tuple(parts))
