"""Converts groups in the format of ART (OpenPipe's Agent Reinforcement Trainer) into token trajectories.

An ART trajectory is a list of chat messages and OpenAI choices, with a reward. It may have additional histories, which
are further conversations from the same episode.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat

from nemo_ext.algorithms.advantages import standardized
from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Completion, Image, Trajectory, TrajectoryGroup
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.columns import METADATA_COLUMNS, Fields
from nemo_ext.data.records import RowFormat, to_sample
from nemo_ext.data.sample import ImageRef, Message, VideoRef

log = logging.getLogger(__name__)

# The keys of an ART trajectory that are ignored without a warning.
_IGNORED_KEYS = {*METADATA_COLUMNS, "metrics", "logs", "start_time", "initial_policy_version", "final_policy_version"}


class History(BaseModel):
    """One conversation in ART's format: chat messages mixed with the OpenAI choices that the policy sampled."""

    messages_and_choices: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


class Episode(History, extra="allow"):
    """One episode in ART's format, where it is called a trajectory: a conversation, a reward and extra histories."""

    reward: FiniteFloat
    advantage: FiniteFloat | None = None
    additional_histories: list[History] = []


class _SampledToken(BaseModel):
    token: str
    logprob: FiniteFloat


class _Logprobs(BaseModel):
    content: list[_SampledToken] | None = None


def art_group(
    records: Sequence[Any],
    name: str,
    data: Data,
    algorithm: AlgorithmSettings,
    chat: ChatEncoder,
    image_of: Callable[[ImageRef | VideoRef], Image],
) -> TrajectoryGroup:
    """Tokenises a list of ART trajectories, and returns them as one group with rewards and advantages.

    Each conversation with something to train on becomes a `Trajectory`. `image_of` loads and resizes an image or a
    video. Raises `UserError` if the group has nothing to train on.
    """
    episodes = [Episode.model_validate(record) for record in records]
    advantages = _advantages(episodes, algorithm)
    for episode in episodes:
        for key in Fields(episode.model_extra).unread(_IGNORED_KEYS):
            _warn_once(f"the key {key:.60} of a trajectory is not read")
    trains_without_logprobs = data.allow_training_without_logprobs
    rows = [
        (trajectory, episode.reward, np.array(float(advantages[number])), number)
        for number, episode in enumerate(episodes)
        for history in (episode, *episode.additional_histories)
        if (trajectory := _tokenized(history, chat, image_of, trains_without_logprobs))
    ]
    if not rows:
        raise UserError("no choice in the group has log-probs; see data.allow_training_without_logprobs")
    trajectories, rewards, own_advantages, numbers = map(list, zip(*rows, strict=True))
    return TrajectoryGroup(name, trajectories, rewards, own_advantages, numbers, is_external=True)


def _advantages(episodes: Sequence[Episode], algorithm: AlgorithmSettings) -> Sequence[float]:
    """Returns each ART episode's advantage: the one recorded with it, unchanged, or else its standardised reward.

    Raises `UserError` if only some of the episodes have a recorded advantage.
    """
    given = [episode.advantage for episode in episodes if episode.advantage is not None]
    if not given:
        return standardized(np.array([episode.reward for episode in episodes]), algorithm).tolist()
    if len(given) < len(episodes):
        raise UserError(f"{len(given)} of the {len(episodes)} trajectories have an advantage; give it to all or none")
    return given


@functools.lru_cache(200)
def _warn_once(message: str) -> None:
    """Logs a warning about the recorded groups of trajectories being read, unless the same warning was logged recently.

    Groups may keep arriving, so there is no point at which to report a total instead.
    """
    log.warning("In the groups, %s", message)


def _tokenized(
    history: History, chat: ChatEncoder, image_of: Callable[[ImageRef | VideoRef], Image], trains_without_logprobs: bool
) -> Trajectory | None:
    """Converts one ART conversation to a trajectory, or returns None if it has no turn to train on.

    Sampled token ids are kept exactly, and earlier turns are never rendered through the chat template again. With
    `trains_without_logprobs`, assistant messages without log-probs are trained on too.
    """
    items = history.messages_and_choices
    sampled = [_completion_of(item) for item in items]
    # A sampled choice becomes an empty message, since its token ids are used and its tool call may not be valid JSON.
    turns = [
        {"role": "assistant", "content": ""} if ids else item.get("message", item)
        for item, ids in zip(items, sampled, strict=True)
    ]
    sample = to_sample({"messages": turns, "tools": history.tools}, "", "", RowFormat(is_as_sampled=True))
    if len(sample.messages) != len(items):
        raise UserError("write each tool result as a message of the role tool, not as a part of another message")
    for earlier, later in zip(sample.messages, turns[1:], strict=False):
        if earlier.role == "assistant" and later.get("role") == "tool_call":
            raise UserError("write a tool call as the tool_calls of its assistant message, not as a turn of its own")
    for warning in sample.warnings:
        _warn_once(warning)
    if any(message.weight != 1 for message in sample.messages):
        _warn_once("an episode is weighted by its advantage alone, so a turn's weight above 0 counts as 1")
    trajectory: Trajectory | None = None
    given: list[Message] = []
    for message, completion in zip(sample.messages, sampled, strict=True):
        is_trained = completion is not None or (trains_without_logprobs and not message.loss_excluded_by)
        if message.role != "assistant" or (trajectory is None and not is_trained):
            given.append(message)
            continue
        images = [image_of(ref) for each in given for ref in each.media]
        if trajectory is None:
            trajectory = chat.prompt(replace(sample, messages=tuple(given)), images)
        else:
            if trajectory.token_ids[-1] != chat.end_of_turn_id:
                trajectory = trajectory.followed_by_ids(np.array([chat.end_of_turn_id]))
            trajectory = trajectory.followed_by(chat.continuation(given, images))
        given = []
        if completion:
            trajectory = trajectory.extended(completion)
        elif is_trained:
            ids = chat.turn_ids(message)
            trajectory = trajectory.extended(Completion(ids, np.full(len(ids), np.nan, np.float32), False, -1))
        else:
            trajectory = trajectory.followed_by_ids(chat.turn_ids(message))
    return trajectory


def _completion_of(item: dict[str, Any]) -> Completion | None:
    """Returns the token ids and log-probs of an OpenAI choice, or None for a message or choice without log-probs."""
    if not (tokens := _Logprobs.model_validate(item.get("logprobs") or {}).content):
        return None
    numbers = [each.token.removeprefix("token_id:") for each in tokens if each.token.startswith("token_id:")]
    if len(numbers) < len(tokens) or not all(number.isdecimal() and len(number) < 10 for number in numbers):
        raise UserError("a choice's tokens must look like token_id:123; start vLLM with --return-tokens-as-token-ids")
    logprobs = np.array([each.logprob for each in tokens], np.float32)
    return Completion(np.array(list(map(int, numbers))), logprobs, item.get("finish_reason") == "length", -1)
