"""Recognises a record's shape and turns it into a Sample. docs/data.md lists the shapes."""

import json
import re
from dataclasses import replace
from typing import Any

from nemo_ext.config.data import Columns
from nemo_ext.data.columns import ANSWER, IMAGES, Fields, prompt_keys, warn_once
from nemo_ext.data.limits import MAX_NESTING, is_shallow
from nemo_ext.data.sample import ImageRef, Message, Part, Sample, first_user_turn
from nemo_ext.data.tables.json_table import parse_json
from nemo_ext.errors import UserError

IMAGE_TAG = "<image>"
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_ENCODED_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:')
_IMAGE_NAME = re.compile(r"^data:image/|^\S+\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_DEFAULT_COLUMNS = Columns()


def to_sample(record: Any, sample_id: str, default_source: str, columns: Columns = _DEFAULT_COLUMNS) -> Sample:
    fields = Fields(record)
    _require_shallow(record)
    if fields.first("video", "videos"):
        raise UserError("video is not supported")
    prompt = fields.first(*prompt_keys(columns))
    if prompt is None:
        raise UserError(
            f"the prompt is missing or empty. It is looked for in {', '.join(prompt_keys(columns))} "
            f"(see data.columns.prompt), and the row has {', '.join(map(str, record)):.200}"
        )
    if isinstance(prompt, str) and _ENCODED_TURNS.match(prompt):
        prompt = _decoded(prompt)
    messages = [to_message(turn) for turn in prompt] if isinstance(prompt, list) else _question(prompt, fields)
    first_user_turn(messages)
    if (system := fields.first("system")) and messages[0].role != "system":
        messages.insert(0, Message("system", (_text(system, "system"),)))
    if (
        len(prompts := [key for key in prompt_keys(columns) if fields.first(key) is not None]) > 1
        and prompts[0] == "prompt"
    ):
        warn_once(f"Rows have both {prompts[0]} and {prompts[1]}, and only the first is read; see data.columns.prompt")
    images = _image_column(record, fields, columns, messages)
    if not images and not any(message.images or message.text.strip() for message in messages):
        raise UserError("the prompt is empty")
    answer = _answer(fields.first(*([columns.answer] if columns.answer else ANSWER)))
    source = str(fields.first("data_source") or default_source)
    return Sample(
        sample_id, source, tuple(_place_images(messages, images)), answer, record, _tools(fields.first("tools"))
    )


def _image_column(record: dict, fields: Fields, columns: Columns, messages: list[Message]) -> list[str | bytes]:
    keys = [columns.images] if columns.images else IMAGES
    listed = fields.first(*keys) or []
    images = [_location(image) for image in (listed if isinstance(listed, list) else [listed]) if image is not None]
    inline = [image for message in messages for image in message.images]
    if not inline and not any(map(fields.has, keys)):
        if columns.images:
            raise UserError(f"data.columns.images names {columns.images}, which the row does not have")
        if column := next((name for name, value in record.items() if _looks_like_an_image(value)), None):
            advice = f"the column {column} seems to hold images, but is not read; set data.columns.images={column}"
            if any(IMAGE_TAG in message.text for message in messages):
                raise UserError(advice)
            warn_once(advice)
    return [] if images == inline else images  # some writers give each image in both places


def _looks_like_an_image(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return bool(_IMAGE_NAME.search(value)) if isinstance(value, str) else isinstance(value, dict) and "bytes" in value


def to_message(turn: Any) -> Message:
    fields = Fields(turn, "each turn")
    role = str(fields.first("role", "from")).strip().lower()
    if role not in _ROLES:
        raise UserError(f"unknown role {role!r:.40}; use one of {', '.join(_ROLES)}")
    content, calls = fields.first("content", "value"), fields.first("tool_calls")
    if role == "function_call":
        content, calls = None, _decoded(content)
    extras: dict[str, Any] = {}
    if calls:
        extras["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := fields.first("reasoning_content"):
        extras["reasoning_content"] = _text(reasoning, "reasoning_content")
    if content is None and not extras:
        raise UserError(f"a {role} turn has no content")
    items = content if isinstance(content, list) else [] if content is None else [content]
    return Message(_ROLES[role], tuple(map(_part, items)), extras)


def _require_shallow(value: Any) -> None:
    if not is_shallow(value):
        raise UserError(f"the row is nested more than {MAX_NESTING} levels deep")


def _question(prompt: Any, fields: Fields) -> list[Message]:
    """One user turn, with ms-swift's older history before it and response after it."""
    history = fields.first("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError("history must be a list of [query, response] pairs")
    texts = [*(text for pair in history for text in pair), prompt]
    texts += [] if (response := fields.first("response")) is None else [response]
    return [Message(("user", "assistant")[index % 2], (_text(text, "a turn"),)) for index, text in enumerate(texts)]


def _text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, int | float):
        raise UserError(f"{what} must be text, not {type(value).__name__}")
    # A column with one fraction or one gap turns its 68 into 68.0.
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _answer(value: Any) -> str | None:
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if value is None or isinstance(value, str | int | float):
        return None if value is None else _text(value, "the answer")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def _decoded(value: Any) -> Any:
    """Some formats hold JSON inside a string."""
    value = parse_json(value) if isinstance(value, str) and value.strip() else value
    _require_shallow(value)
    return value


def _tools(value: Any) -> list[Any] | None:
    tools = _decoded(value) or None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError("tools must be a list of objects")
    return tools and [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _tool_call(call: Any) -> dict[str, Any]:
    function = Fields(Fields(call, "a tool call").first("function") or call, "a tool call")
    arguments = _decoded(function.first("arguments")) or {}
    return {
        "type": "function",
        "function": {"name": _text(function.first("name"), "a tool's name"), "arguments": arguments},
    }


def _part(item: Any) -> Part:
    if not isinstance(item, dict):
        return _text(item, "content")
    fields = Fields(item)
    kind, image, text = fields.first("type"), fields.first("image_url", "image", "url", "path"), fields.first("text")
    if kind in ("image", "image_url") or (kind is None and image is not None):
        return ImageRef(None if image is None else _location(image))
    if kind in ("text", None) and text is not None:
        return _text(text, "text")
    if "video" in str(kind):
        raise UserError("video is not supported")
    raise UserError(f"content of type {kind!r:.40} is not supported; use text, image or image_url")


def _location(image: Any) -> str | bytes:
    location = Fields(image).first("bytes", "url", "path", "image") if isinstance(image, dict) else image
    if not isinstance(location, str | bytes) or not location:
        raise UserError(f"an image must be a path, bytes, base64 or a data URI, not {image!r:.60}")
    return location


def _place_images(messages: list[Message], images: list[str | bytes]) -> list[Message]:
    """Give the image column to the empty image parts, or else the tags, or else the first user turn."""
    slot = ImageRef(None)

    def count_slots() -> int:
        return sum(message.parts.count(slot) for message in messages)

    if images and not count_slots():
        messages = [_split_at_tags(message) if message.role in ("user", "tool") else message for message in messages]
    if images and not count_slots():
        first = first_user_turn(messages)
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
