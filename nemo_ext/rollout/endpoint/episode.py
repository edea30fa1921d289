"""An agent's episode: a tree of the turns that it was given. Their sampled ids are what is trained.

A request goes on from the last of our replies that it still holds unchanged, and only what follows is tokenised. So an
edit, a retry or a sub-agent starts a branch. Every sampled turn is trained once, after the very ids that it followed.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from nemo_ext.core.errors import UserError
from nemo_ext.core.token_columns import SAMPLER_LOGPROBS, WEIGHT_VERSIONS
from nemo_ext.core.trajectory import Completion, Trajectory
from nemo_ext.data.chat import ChatEncoder, printable
from nemo_ext.data.limits import LONGEST_TOKEN
from nemo_ext.data.sample import Message, Sample, count_characters
from nemo_ext.envs.agents.function import Outcome
from nemo_ext.envs.rewards.arguments import Response
from nemo_ext.envs.tools.interface import CallRecord
from nemo_ext.inference.interface import Inference, Seed, Turn
from nemo_ext.rollout.endpoint.media import SentMedia, media_key
from nemo_ext.rollout.endpoint.replies import Spoken, as_message, spoken
from nemo_ext.rollout.endpoint.requests import ChatRequest, Refusal
from nemo_ext.rollout.episode import Rules, Transcript
from nemo_ext.system.coroutines import all_of

TOO_LONG = "context_length_exceeded"  # OpenAI's code, on which frameworks shorten their history


@dataclass
class Shared:
    """What the episodes of a group have in common, while they are played."""

    inference: Inference
    chat: ChatEncoder
    media: SentMedia
    openings: dict[str, Trajectory] = field(default_factory=dict)  # prompts that hold none of our replies


@dataclass(frozen=True, eq=False)
class Prompt:
    """A request as ids. The tokens of earlier replies in it are marked as targets."""

    request: ChatRequest
    key: str
    tokens: Trajectory
    parent: "Reply | None"


@dataclass(frozen=True, eq=False)
class Reply:
    """One sampled turn."""

    prompt: Prompt
    seed: Seed
    turn: Turn
    spoken: Spoken
    message: Message

    @property
    def token_ids(self) -> np.ndarray:
        """Those that are trained."""
        return self.turn.token_ids[: self.spoken.trained]

    @property
    def logprobs(self) -> np.ndarray:
        """The sampler's, of those."""
        return np.concatenate([part.logprobs for part in self.turn.parts])[: self.spoken.trained]

    @property
    def weight_versions(self) -> np.ndarray:
        """Likewise."""
        versions = [np.full(len(part.token_ids), part.weight_version, np.int32) for part in self.turn.parts]
        return np.concatenate(versions)[: self.spoken.trained]

    @property
    def is_kept_whole(self) -> bool:
        """Whether later turns follow all of it. They do not see a stop string."""
        return self.spoken.kept == self.spoken.trained

    def history(self) -> Trajectory:
        """The conversation up to the end of this turn, as a later one sees it."""
        kept = Trajectory(self.token_ids[: self.spoken.kept], np.ones(self.spoken.kept, bool))
        return self.prompt.tokens.followed_by(kept).followed_by_ids(np.array(self.spoken.closing, np.int64))

    def path(self) -> list["Reply"]:
        """From the first of its conversation to itself."""
        path = [self]
        while parent := path[-1].prompt.parent:
            path.append(parent)
        return path[::-1]


class AgentEpisode:
    """Its record, and the one way to add to it."""

    def __init__(self, rules: Rules, seed: Seed, shared: Shared) -> None:
        self.rules, self._seed = rules, seed
        self._shared: Shared | None = shared
        self.outcome: Outcome = None
        self.replies: list[Reply] = []
        self.refusals, self.has_hit_a_limit = 0, False
        self._by_key: dict[str, Reply] = {}  # by the conversation that ends with it
        self._times_asked: Counter[str] = Counter()

    async def prepare(self, request: ChatRequest) -> Prompt:
        """Raises Refusal for a request that cannot be answered."""
        self._require_room(request)
        keys = _conversation_keys(request)
        known = max((count for count, key in enumerate(keys) if key in self._by_key), default=0)
        parent = self._by_key[keys[known]] if known else None
        try:
            tokens = await self._tokens(request, keys[-1], parent, request.messages[known:])
        except UserError as error:
            raise Refusal(str(error)) from None
        if len(tokens) >= self.rules.max_tokens:
            raise self._beyond_a_limit(self._too_long(f"{len(tokens):,} tokens"), TOO_LONG)
        return Prompt(replace(request, messages=tuple(map(_without_uris, request.messages))), keys[-1], tokens, parent)

    async def answer(self, prompt: Prompt) -> list[Reply]:
        """One for each choice. A seed follows from what was asked, so the order of requests does not matter."""
        seeds = []
        for _ in range(prompt.request.choices):
            seeds.append(Seed.of(self._seed.value, self._seed.index, prompt.key, self._times_asked[prompt.key]))
            self._times_asked[prompt.key] += 1
        replies = await all_of(self._sample(prompt, seed) for seed in seeds)
        if self._shared:
            self.has_hit_a_limit = False  # it has found a way on
            for reply in reversed(replies):  # where choices read the same, the first is taken to be meant
                self._by_key[_extended(prompt.key, reply.message)] = reply
                self.replies.append(reply)
        return replies

    def end(self) -> None:
        """Later replies are not recorded: the agent has not seen them."""
        self._shared = None
        self._by_key.clear()

    @property
    def turns(self) -> list[Turn]:
        """All that it was given, on any branch."""
        return [reply.turn for reply in self.replies]

    @property
    def parts(self) -> list[Completion]:
        """All that was sampled."""
        return [part for turn in self.turns for part in turn.parts]

    @property
    def sampled_tokens(self) -> int:
        """Those that carry loss."""
        return sum(reply.spoken.trained for reply in self.replies)

    @property
    def truncated(self) -> bool:
        """Whether it ended at one of the recipe's limits, or its last reply was cut off."""
        return self.has_hit_a_limit or any(reply.spoken.is_cut_off for reply in self.replies[-1:])

    @property
    def calls(self) -> list[CallRecord]:
        """The tool calls in its replies."""
        calls = (call["function"] for reply in self.replies for call in reply.message.extras.get("tool_calls", ()))
        return [CallRecord(call["name"], call["arguments"]) for call in calls]

    def branches(self) -> list[Reply]:
        """The replies that no later one follows whole, in an order that does not depend on timing."""
        followed = {each for reply in self.replies for each in reply.path()[:-1] if each.is_kept_whole}
        ends = [reply for reply in self.replies if reply not in followed]
        return sorted(ends, key=lambda reply: reply.seed.value)

    def trajectories(self) -> list[Trajectory]:
        """One for each branch. A turn that several have is a target in the first of them only."""
        trained: set[Reply] = set()
        trajectories = []
        for last in self.branches():
            own = [each for each in last.path() if each is last or (each.is_kept_whole and each not in trained)]
            trained.update(own)
            trajectories.append(replace(_trajectory(last, own), truncated=self.truncated))
        return trajectories

    def response(self) -> Response:
        """As rewards see it: the last reply, and what led to it from the first of that conversation."""
        if not self.replies:
            return Response("", 0, self.truncated)
        last = self.replies[-1]
        first = last.path()[0].prompt
        messages = [*last.prompt.request.messages[len(first.request.messages) :], last.message]
        turns = [{"role": message.role, "content": message.text} for message in messages]
        turns[-1]["content"] = text = self.rules.chat.prefill + last.spoken.text
        token_ids = np.concatenate([last.prompt.tokens.token_ids[len(first.tokens) :], last.token_ids])
        calls = [vars(call) for call in self.calls]
        longest = max(reply.spoken.trained for reply in self.replies)  # the limit that rewards know is a reply's
        return Response(text, longest, self.truncated, turns, calls, token_ids=token_ids)

    def transcript(self, asked: Sample) -> Transcript:
        """The conversation of its last reply, which need not begin as the row does. Replies are as sampled."""
        last = self.replies[-1]
        request, images = last.prompt.request, [span.image for span in last.prompt.tokens.images]
        messages = [replace(each, marked_by="loss") if each.role == "assistant" else each for each in request.messages]
        for reply in last.path():
            place = len(reply.prompt.request.messages)
            messages[place : place + 1] = [
                Message("assistant", (self.rules.chat.prefill + printable(reply.spoken.text),))
            ]
        return Transcript(messages, images, request.tools)

    def _require_room(self, request: ChatRequest) -> None:
        """What can be known before anything is decoded."""
        rules, sample = self.rules, Sample("", "", request.messages, tools=request.tools)
        if self._times_asked.total() + request.choices > rules.max_replies:
            raise self._beyond_a_limit(f"the episode has used up rollout.agent_max_replies={rules.max_replies}")
        if len(sample.images) > rules.max_images:
            raise self._beyond_a_limit(f"the request has more images than rollout.max_images={rules.max_images}")
        if len(sample.videos) > rules.max_videos:
            raise self._beyond_a_limit(f"the request has more videos than rollout.max_videos={rules.max_videos}")
        if (characters := count_characters(sample)) > rules.max_tokens * LONGEST_TOKEN:
            raise self._beyond_a_limit(self._too_long(f"{characters:,} characters"), TOO_LONG)

    def _beyond_a_limit(self, message: str, code: str = "limit_exceeded") -> Refusal:
        self.has_hit_a_limit = True
        return Refusal(message, code)

    def _too_long(self, length: str) -> str:
        limit = f"{self.rules.max_tokens:,} tokens, which is data.max_tokens plus the longest answer"
        return f"the request has {length}, and the maximum context length is {limit}"

    def _playing(self) -> Shared:
        if self._shared is None:
            raise Refusal("the episode has ended", "invalid_api_key", 401)
        return self._shared

    async def _tokens(self, request: ChatRequest, key: str, parent: Reply | None, new: Sequence[Message]) -> Trajectory:
        shared = self._playing()
        has_a_later_one = any(message.role == "system" for message in request.messages[1:])
        if has_a_later_one and not self.rules.chat.shows_later_system_messages:
            raise UserError("the model's chat template shows a system message only at the start; send it as the user's")
        images = await shared.media.resized([ref for message in new for ref in message.media])
        if parent:
            return parent.history().followed_by(shared.chat.continuation(new, images))
        if key not in shared.openings:
            shared.openings[key] = shared.chat.prompt(Sample("", "", request.messages, tools=request.tools), images)
        return shared.openings[key]

    async def _sample(self, prompt: Prompt, seed: Seed) -> Reply:
        request, rules = prompt.request, self.rules
        room = min(rules.max_tokens - len(prompt.tokens), rules.sampling.max_new_tokens)
        room = min(room, request.max_tokens or room)
        sampling = replace(rules.sampling, max_new_tokens=room, stop_strings=request.stop_strings)
        turn = await self._playing().inference.sample(prompt.tokens, sampling, seed)
        ids = turn.token_ids.tolist()
        said = spoken(ids, ids[-1] in sampling.stop_ids, request.stop_strings, rules.chat)
        return Reply(prompt, seed, turn, said, as_message(said.text, request, rules.chat))


def _trajectory(last: Reply, trained: Sequence[Reply]) -> Trajectory:
    tokens = last.prompt.tokens.followed_by_ids(last.token_ids)
    is_target = np.zeros(len(tokens), bool)
    for reply in trained:
        start = len(reply.prompt.tokens)
        is_target[start : start + reply.spoken.trained] = True
    columns = {
        SAMPLER_LOGPROBS: np.concatenate([reply.logprobs for reply in trained]),
        WEIGHT_VERSIONS: np.concatenate([reply.weight_versions for reply in trained]),
    }
    return replace(tokens, is_target=is_target, columns=columns, routes=_routes(last, len(tokens) - 1))


def _routes(last: Reply, places: int) -> np.ndarray | None:
    """Each turn's go on from the last sampled token in its prompt, which a stop string may have moved back."""
    stretches: list[np.ndarray] = []
    for reply in reversed(last.path()):
        own = [each for part in reply.turn.parts for each in (part.shared_routes, part.routes) if each is not None]
        if not own:
            return None
        first = reply.prompt.tokens.known_routes
        stretches.append(np.concatenate(own)[: places - first])
        places = first
    return np.concatenate(stretches[::-1])


def _conversation_keys(request: ChatRequest) -> list[str]:
    """For each number of its first messages, from none to all."""
    keys = [xxhash.xxh3_128_hexdigest(json.dumps(request.tools).encode())]
    for message in request.messages:
        keys.append(_extended(keys[-1], message))
    return keys


def _extended(key: str, message: Message) -> str:
    """Clients trim a reply, name it, or write its calls' arguments in another order. None of that is an edit."""
    content: Any = list(_runs_of_text(message))
    extras = message.extras
    if message.role == "assistant" and not message.media:
        content = message.text.strip()
        extras = {"calls": extras.get("tool_calls"), "reasoning": extras.get("reasoning_content", "").strip()}
    return xxhash.xxh3_128_hexdigest(json.dumps([key, message.role, content, extras], sort_keys=True).encode())


def _runs_of_text(message: Message) -> Iterator[str]:
    """With a picture's key between each two, so that it does not matter how text is split into parts."""
    text = ""
    for part in message.parts:
        if isinstance(part, str):
            text += part
        else:
            yield from (text, media_key(part))
            text = ""
    yield text


def _without_uris(message: Message) -> Message:
    parts = [part if isinstance(part, str) else type(part)(None) for part in message.parts]
    return replace(message, parts=tuple(parts)) if message.media else message
