"""Recognises a record's shape (EasyR1, LLaVA or OpenAI messages) and turns it into a Sample."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from nemo_ext.config.schema import QUESTION_SLOT
from nemo_ext.errors import UserError

IMAGE_TAG = "<image>"
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


@dataclass(frozen=True)
class ImageRef:
    """A path or data URI. None stands for the next entry of the row's image column."""

    location: str | None


type Part = str | ImageRef


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    extras: dict[str, Any] = field(default_factory=dict)  # for the chat template: tool calls, reasoning

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Sample:
    id: str  # the file and row
    source: str
    messages: tuple[Message, ...]
    answer: str | None
    row: dict[str, Any]

    @property
    def images(self) -> list[str]:
        parts = (part for message in self.messages for part in message.parts)
        return [part.location for part in parts if isinstance(part, ImageRef) and part.location]

    def as_prompt(self) -> "Sample":
        """Without a last assistant turn, which becomes the answer if the row has no other."""
        if self.messages[-1].role != "assistant":
            return self
        answer = self.messages[-1].text if self.answer is None else self.answer
        return replace(self, messages=self.messages[:-1], answer=answer)

    def as_demonstration(self) -> "Sample":
        """With the answer as a last assistant turn, if the conversation waits for one."""
        if self.messages[-1].role == "assistant" or self.answer is None:
            return self
        return replace(self, messages=(*self.messages, Message("assistant", (self.answer,))))

    def with_prompts(self, system_prompt: str | None, template: str | None) -> "Sample":
        messages = list(self.messages)
        if template is not None:
            before, after = QUESTION_SLOT.split(template)
            first = _first_user_turn(messages)
            messages[first] = replace(messages[first], parts=(before, *messages[first].parts, after))
        if system_prompt and messages[0].role != "system":
            messages.insert(0, Message("system", (system_prompt,)))
        return replace(self, messages=tuple(messages))


def to_sample(record: Any, sample_id: str, default_source: str) -> Sample:
    if not isinstance(record, dict):
        raise UserError(f"a row must be a JSON object, not {type(record).__name__}")
    if _first(record, "video", "videos"):
        raise UserError("video is not supported")
    turns = _first(record, "messages", "conversations")
    if turns is not None:
        if not isinstance(turns, list):
            raise UserError("messages must be a list of turns")
        messages = [_message(turn) for turn in turns]
    elif record.get("problem") is not None:
        messages = [Message("user", (_text(record["problem"], "problem"),))]
    else:
        raise UserError(f"expected a key problem, conversations or messages, but found {', '.join(record) or 'none'}")
    _first_user_turn(messages)
    images = _first(record, "images", "image") or []
    messages = _place_images(messages, [_location(item) for item in (images if isinstance(images, list) else [images])])
    answer = _first(record, "answer", "solution")
    if answer is not None and not isinstance(answer, str):
        answer = json.dumps(answer, ensure_ascii=False)
    return Sample(sample_id, str(record.get("data_source") or default_source), tuple(messages), answer, record)


def _first(record: dict[str, Any], *keys: str) -> Any:
    """Null means absent: Arrow fills in the keys that other rows have."""
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _first_user_turn(messages: list[Message]) -> int:
    for index, message in enumerate(messages):
        if message.role == "user":
            return index
    raise UserError("the conversation has no user turn")


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | int | float):
        raise UserError(f"{what} must be text, not {type(value).__name__}")
    return str(value)


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise UserError("each turn must be an object with role and content, or from and value")
    role = _first(turn, "role", "from")
    if str(role).lower() not in _ROLES:
        raise UserError(f"unknown role {role!r}; use one of {', '.join(_ROLES)}")
    extras = {key: turn[key] for key in ("tool_calls", "reasoning_content") if turn.get(key)}
    if not extras and "content" not in turn and "value" not in turn:
        raise UserError(f"a {role} turn has neither content nor value")
    content = _first(turn, "content", "value")
    items = content if isinstance(content, list) else [] if content is None else [content]
    return Message(_ROLES[role.lower()], tuple(map(_part, items)), extras)


def _part(item: Any) -> Part:
    if not isinstance(item, dict):
        return _text(item, "content")
    kind = item.get("type")
    if kind in ("image", "image_url"):
        location = _first(item, "image_url", "image", "url", "path")
        return ImageRef(None if location is None else _location(location))
    if kind in ("text", None) and item.get("text") is not None:
        return _text(item["text"], "text")
    raise UserError(f"content of type {kind!r} is not supported; use text, image or image_url")


def _location(image: Any) -> str:
    location = _first(image, "url", "path") if isinstance(image, dict) else image
    if not isinstance(location, str) or not location:
        raise UserError(f"an image must be a path or a data URI, not {image!r:.60}")
    return location


def _place_images(messages: list[Message], images: list[str]) -> list[Message]:
    """Give the image column to the empty image parts, or else the tags, or else the first user turn."""
    slot = ImageRef(None)

    def count_slots() -> int:
        return sum(message.parts.count(slot) for message in messages)

    if images and not count_slots():
        messages = [_split_at_tags(message) if message.role in ("user", "tool") else message for message in messages]
    if images and not count_slots():
        first = _first_user_turn(messages)
        messages[first] = replace(messages[first], parts=(slot,) * len(images) + messages[first].parts)
    if count_slots() != len(images):
        raise UserError(f"the text has {count_slots()} {IMAGE_TAG} places, but the row lists {len(images)} images")
    remaining = iter(images)
    return [
        replace(message, parts=tuple(ImageRef(next(remaining)) if part == slot else part for part in message.parts))
        for message in messages
    ]


def _split_at_tags(message: Message) -> Message:
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, ImageRef):
            parts.append(part)
            continue
        first, *others = part.split(IMAGE_TAG)
        parts.append(first)
        for text in others:
            parts += [ImageRef(None), text]
    return replace(message, parts=tuple(part for part in parts if part))
