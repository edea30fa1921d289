"""Groups in ART's form: messages and OpenAI choices, with additional histories."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat

from nemo_ext.algorithms.advantages import standardized
from nemo_ext.config.schema import Recipe
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.records import to_sample
from nemo_ext.data.sample import Message
from nemo_ext.errors import UserError
from nemo_ext.trajectory import Completion, Image, Trajectory, TrajectoryGroup


class History(BaseModel):
    messages_and_choices: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


class Episode(History):
    reward: FiniteFloat
    additional_histories: list[History] = []


class _SampledToken(BaseModel):
    token: str
    logprob: FiniteFloat


class _Logprobs(BaseModel):
    content: list[_SampledToken] | None = None


def art_group(
    records: Sequence[Any], name: str, recipe: Recipe, chat: ChatEncoder, image_of: Callable[[str | bytes], Image]
) -> TrajectoryGroup:
    episodes = [Episode.model_validate(record) for record in records]
    advantages = standardized(np.array([episode.reward for episode in episodes]), recipe.algorithm)
    trains_on_plain = recipe.data.allow_training_without_logprobs
    rows = [
        (trajectory, episode.reward, float(advantages[number]), number)
        for number, episode in enumerate(episodes)
        for history in (episode, *episode.additional_histories)
        if (trajectory := _tokenized(history, chat, image_of, trains_on_plain))
    ]
    if not rows:
        raise UserError("no choice in the group has log-probs; see data.allow_training_without_logprobs")
    return TrajectoryGroup(name, *map(list, zip(*rows, strict=True)))


def _tokenized(
    history: History, chat: ChatEncoder, image_of: Callable[[str | bytes], Image], trains_on_plain: bool
) -> Trajectory | None:
    """Sampled ids are kept as they are, and earlier turns are never rendered again."""
    items = history.messages_and_choices
    sampled = [_sampled(item) for item in items]
    # What a choice says is in its ids, and its tool call need not be valid JSON.
    turns = [
        {"role": "assistant", "content": ""} if ids else item.get("message", item)
        for item, ids in zip(items, sampled, strict=True)
    ]
    sample = to_sample({"messages": turns, "tools": history.tools}, "", "")
    trajectory: Trajectory | None = None
    given: list[Message] = []
    for message, completion in zip(sample.messages, sampled, strict=True):
        if message.role != "assistant" or (trajectory is None and not completion and not trains_on_plain):
            given.append(message)
            continue
        images = [image_of(location) for each in given for location in each.images]
        if trajectory is None:
            trajectory = chat.prompt(replace(sample, messages=tuple(given)), images)
        else:
            if trajectory.token_ids[-1] != chat.end_of_turn_id:
                trajectory = trajectory.followed_by(_given([chat.end_of_turn_id]))
            trajectory = trajectory.followed_by(chat.continuation(given, images))
        given = []
        if completion:
            trajectory = trajectory.extended(completion)
        elif trains_on_plain:
            ids = chat.turn_ids(message)
            trajectory = trajectory.extended(Completion(ids, np.full(len(ids), np.nan, np.float32), False, -1))
        else:
            trajectory = trajectory.followed_by(_given(chat.turn_ids(message).tolist()))
    return trajectory


def _given(ids: list[int]) -> Trajectory:
    return Trajectory(np.array(ids), np.zeros(len(ids), bool))


def _sampled(item: dict[str, Any]) -> Completion | None:
    if not (tokens := _Logprobs.model_validate(item.get("logprobs") or {}).content):
        return None
    numbers = [each.token.removeprefix("token_id:") for each in tokens if each.token.startswith("token_id:")]
    if len(numbers) < len(tokens) or not all(number.isdecimal() and len(number) < 10 for number in numbers):
        raise UserError("a choice's tokens must look like token_id:123; start vLLM with --return-tokens-as-token-ids")
    logprobs = np.array([each.logprob for each in tokens], np.float32)
    return Completion(np.array(list(map(int, numbers))), logprobs, item.get("finish_reason") == "length", -1)
