"""One attempt at a prompt: the policy's turns, and the observations between them. Ids are only ever appended."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

from PIL.Image import Image as Picture

from nemo_ext.config.schema import Recipe
from nemo_ext.data.chat import ChatEncoder, printable
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.limits import LONGEST_TOKEN
from nemo_ext.data.sample import ImageRef, Message
from nemo_ext.rewards.arguments import Response
from nemo_ext.rollout.engine import Request, derive_seed
from nemo_ext.tools.reaction import CallRecord, Content, Pictures, Reactor
from nemo_ext.trajectory import Completion, ImageSpan


@dataclass(frozen=True)
class Rules:
    """What all episodes of one occasion have in common."""

    recipe: Recipe
    chat: ChatEncoder
    max_new_tokens: int

    @cached_property
    def resize(self) -> ImageResizer:
        return self.chat.require_resizer(self.recipe.data)

    def turn_limit(self, room: int) -> int:
        return min(room, self.recipe.tools.max_turn_tokens or room)


class Episode:
    def __init__(self, first: Request, index: int, rules: Rules, reactor: Reactor | None, pictures: Pictures) -> None:
        """Without a reactor it has one turn."""
        self._first, self._index, self._rules = first, index, rules
        self._reactor, self._pictures = reactor, list(pictures)
        self.trajectory, self.turns = first.prompt, 0
        self.calls: list[CallRecord] = []
        self._messages: list[dict[str, str]] = []
        self._answer, self._reward = "", 0.0

    def advance(self, completion: Completion, next_id: int) -> Request | None:
        """Takes a turn, and reacts to it. Returns the request for the next, unless the episode is over."""
        chat = self._rules.chat
        self.trajectory, self.turns = self.trajectory.extended(completion), self.turns + 1
        spoken = completion.token_ids if completion.truncated else completion.token_ids[:-1]
        self._answer = chat.prefill + chat.tokenizer.decode(spoken.tolist())  # a template may have opened <think>
        self._messages.append({"role": "assistant", "content": self._answer})
        if self._reactor is None:
            return None
        is_last = self.turns == self._rules.recipe.tools.max_turns or completion.token_ids[-1] != chat.end_of_turn_id
        reaction = self._reactor.react(self._answer, self._pictures, is_last)
        self.calls += reaction.calls
        self._reward += reaction.reward
        if reaction.is_done:
            self._answer = self._answer if reaction.answer is None else reaction.answer
        elif not is_last and self._show(self._reactor, reaction.observations, reaction.calls):
            return self._request(next_id)
        else:
            self.trajectory = replace(self.trajectory, truncated=True)
        self._pictures.clear()
        return None

    def response(self) -> Response:
        calls, is_truncated = [asdict(call) for call in self.calls], bool(self.trajectory.truncated)
        token_ids = self.trajectory.token_ids[len(self._first.prompt) :]
        return Response(self._answer, self._used, is_truncated, self._messages, calls, self._reward, token_ids)

    @property
    def _used(self) -> int:
        return len(self.trajectory) - len(self._first.prompt)

    def _show(self, reactor: Reactor, observations: Sequence[Content], calls: Sequence[CallRecord]) -> bool:
        if self._append(reactor.role, observations):
            return True
        for call in calls:
            call.failure = call.failure or "no_room"
        return self._append(reactor.role, [reactor.refusal("there is no room for the result; answer now")])

    def _append(self, role: str, observations: Sequence[Content]) -> bool:
        """Tokens and images are added together or not at all, and only if the policy can still reply."""
        room, parts = self._rules.max_new_tokens - self._used, [part for each in observations for part in each]
        pictures = [part for part in parts if isinstance(part, Picture)]
        if len(self.trajectory.images) + len(pictures) > self._rules.recipe.rollout.max_images:
            return False
        if sum(len(part) for part in parts if isinstance(part, str)) > room * LONGEST_TOKEN:
            return False
        messages = [
            Message(role, tuple(printable(part) if isinstance(part, str) else ImageRef(None) for part in content))
            for content in observations
        ]
        context = self._rules.chat.continuation(messages, [self._rules.resize(picture) for picture in pictures])
        if len(context) >= room:
            return False
        self.trajectory = self.trajectory.followed_by(context)
        self._pictures += [partial(_itself, _kept(*pair)) for pair in zip(pictures, context.images, strict=True)]
        self._messages += [{"role": role, "content": message.text} for message in messages]
        return True

    def _request(self, request_id: int) -> Request:
        limit = self._rules.turn_limit(self._rules.max_new_tokens - self._used)
        return replace(
            self._first,
            id=request_id,
            prompt=replace(self.trajectory, sampler_logprobs=None, routes=None),
            answers=1,
            seed=derive_seed(self._first.seed, self._index, self.turns),
            sampling=replace(self._first.sampling, max_new_tokens=limit),
        )


def _kept(picture: Picture, shown: ImageSpan) -> Picture:
    """For later calls, a result keeps about twice the side that the model saw. Thousands are held at once."""
    factor = max(picture.size) // (2 * max(shown.image.pixels.shape))
    return picture.reduce(factor) if factor > 1 else picture


def _itself(picture: Picture) -> Picture:
    return picture
