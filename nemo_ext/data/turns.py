"""Parses the turns of a conversation in a dataset row: roles, content parts, tool calls and per-turn loss weights."""

import dataclasses
import json
from dataclasses import replace
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import Fields
from nemo_ext.data.content_blocks import REASONING_KEYS, in_openais_form, words_and_calls
from nemo_ext.data.sample import ImageRef, ImageSize, Message, Part, VideoRef
from nemo_ext.data.values import as_text, parse_if_json, without_nulls
from nemo_ext.data.video_refs import video_ref

_CALL_ROLES = ("function_call", "tool_call")  # roles whose content is a tool call, in JSON
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "observation": "tool",
    "tool_response": "tool",
    "function": "tool",
}
_MOST_WEIGHT = 1e6
_WEIGHT_KEYS = ("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
_HARMLESS_IN_A_TURN = ("id", "index", "tool_call_id", "timestamp")
_HARMLESS_IN_A_PART = ("detail", "index", "mime_type", "cache_control")
_IMAGE_KEYS = ("bytes", "image_url", "image", "url", "path")


class TurnReader:
    """Parses one dataset row's turns, tool schemas and media entries, in chat formats such as OpenAI's or ShareGPT.

    Anything that is ignored or reinterpreted adds a message to `warnings`. Malformed input raises `UserError`. Pass
    `has_filled_nulls` for rows from Arrow, whose objects are padded with null keys.
    """

    def __init__(self, has_filled_nulls: bool = False) -> None:
        self._has_filled_nulls = has_filled_nulls
        self.warnings: list[str] = []

    def conversation(self, turns: list[Any]) -> list[Message]:
        """Converts a row's list of turns to `Message`s.

        Each turn gives one message, except that tool results within a turn's content become messages of their own.
        """
        messages: list[Message] = []
        for turn in (each for given in turns for each in in_openais_form(given, self.warnings)):
            fields = Fields(turn, "each turn")
            if not fields.first_key("role", "from"):
                raise UserError("a turn has no role")
            messages.append(self._message(str(fields.first("role", "from")).strip().lower(), fields))
        return messages

    def tools(self, value: Any) -> list[Any] | None:
        """Converts a row's `tools` column to a list of tool schemas in OpenAI's format. Returns None if it is empty."""
        tools = self._as_written(value) or None
        if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise UserError("tools must be a list of objects")
        return tools and [tool if "function" in tool else _function_tool(tool) for tool in tools]

    def image(self, value: Any) -> ImageRef:
        """Parses one image entry of a row: a location, or an object with a location and resizing options."""
        if not isinstance(value, dict):
            return ImageRef(_location(value))
        fields = Fields(value)
        image = ImageRef(_location(fields.first(*_IMAGE_KEYS)), _own_size(fields))
        self._warn_unread(fields, "an image", (*_IMAGE_KEYS, *_HARMLESS_IN_A_PART, "type"))
        return image

    def video(self, value: Any) -> VideoRef:
        """Parses one video entry, from a video column or a turn's content, and warns about its unread keys."""
        video, unread = video_ref(value)
        self.warnings += [f"the key {name:.60} of a video is not read" for name in unread]
        return video

    def _message(self, role: str, fields: Fields) -> Message:
        if role not in _ROLES:
            raise UserError(f"unknown role {role!r:.40}; use one of {', '.join(_ROLES)}")
        content, calls = fields.first_even_if_blank("content", "value"), fields.first("tool_calls", "function_call")
        if role in _CALL_ROLES:
            content, calls = words_and_calls(content, role) if isinstance(content, str) else ("", content)
            if not calls:
                raise UserError(f"a {role} turn has no content")
        extras: dict[str, Any] = {}
        calls = calls if isinstance(calls, list) else [calls] if calls else []
        if calls:
            extras["tool_calls"] = list(map(self._tool_call, calls))
        if reasoning := fields.first(*REASONING_KEYS):
            extras["reasoning_content"] = as_text(reasoning, "reasoning_content")
        if content is None and not extras:
            raise UserError(f"a {role} turn has no content")
        if _ROLES[role] == "tool" and isinstance(content, dict) and not {"type", "text", *_IMAGE_KEYS} & content.keys():
            content = json.dumps(self._as_written(content), ensure_ascii=False, default=str)
        items = content if isinstance(content, list) else [] if content is None else [content]
        message = Message(
            _ROLES[role], tuple(map(self._part, items)), extras, *self._loss_settings(_ROLES[role], fields)
        )
        if message.role == "tool":
            answered = _identifier(fields.first("tool_call_id", "call_id"))
            message = replace(message, call_ids=(answered,), tool_name=_identifier(fields.first("name")))
        elif calls:
            ids = (Fields(call).first("call_id", "id") or fields.peek("tool_call_id") for call in calls)
            message = replace(message, call_ids=tuple(map(_identifier, ids)))
        self._warn_unread(fields, "a turn", _HARMLESS_IN_A_TURN)
        return message

    def _loss_settings(self, role: str, fields: Fields) -> tuple[str | None, float]:
        """Reads a turn's loss settings. Returns the key that excludes the turn from the loss, or None, and its weight.

        The weight is the product of the turn's positive weights. Both apply only to assistant turns.
        """
        mark, product = None, 1.0
        for key in _WEIGHT_KEYS:
            if (weight := _as_weight(fields.peek(key))) is None:
                continue
            fields.take(key)
            if not abs(weight) <= _MOST_WEIGHT:
                raise UserError(f"a turn's {key} is not a finite number of at most {_MOST_WEIGHT:g}")
            if weight < 0:
                self.warnings.append(f"a turn's {key} is below 0, and counts as 0")
            if weight <= 0:
                mark = mark or key
            elif role != "assistant":
                self.warnings.append(f"{key} asks for a loss on a {role} turn, but only assistant turns are trained")
            else:
                product *= weight
        if (masked := _as_weight(fields.peek("masked"))) is not None:
            fields.take("masked")
            mark = mark or ("masked" if masked else None)
        return (mark if role == "assistant" else None), product

    def _tool_call(self, call: Any) -> dict[str, Any]:
        """Converts one tool call to OpenAI's format, with its arguments parsed from JSON."""
        function = Fields(Fields(call, "a tool call").first("function") or call, "a tool call")
        name = as_text(function.first("name"), "a tool's name")
        arguments = self._as_written(function.first_even_if_blank("arguments", "parameters", "args", "input")) or {}
        self._warn_unread(function, "a tool call", ("id", "call_id", "type", "index", "cache_control"))
        return {"type": "function", "function": {"name": name, "arguments": arguments}}

    def _part(self, item: Any) -> Part:
        """Converts one item of a turn's content to text, an image reference or a video reference."""
        if not isinstance(item, dict):
            return as_text(item, "content")
        fields = Fields(item)
        kind = fields.first("type")
        if kind in ("video", "video_url", "input_video") or (kind is None and fields.first_key("video", "video_url")):
            return self.video(item)
        part: Part
        if kind in ("image", "image_url", "input_image") or (kind is None and fields.first_key(*_IMAGE_KEYS)):
            given = fields.first(*_IMAGE_KEYS, "value") or _source_of(fields)
            part = ImageRef(None) if given is None else self.image(given)
            part = replace(part, size=_own_size(fields) or part.size)
        elif (
            kind in ("text", "input_text", "output_text", None)
            and (text := fields.first_even_if_blank("text", "value")) is not None
        ):
            part = as_text(text, "text")
        else:
            raise UserError(
                f"content of type {kind!r:.40} is not supported; use text, image, image_url, video or video_url"
            )
        self._warn_unread(fields, "a turn's part", _HARMLESS_IN_A_PART)
        return part

    def _as_written(self, value: Any) -> Any:
        """Restores a JSON value to what its author wrote: drops the nulls that Arrow added, and parses a JSON string.

        Nulls inside a JSON string are kept, since Arrow cannot have added them.
        """
        return parse_if_json(without_nulls(value) if self._has_filled_nulls else value)

    def _warn_unread(self, fields: Fields, what: str, harmless: tuple[str, ...]) -> None:
        """Adds a warning for each key of an object in a dataset row that has not been read and is not in `harmless`."""
        self.warnings += [f"the key {name:.60} of {what} is not read" for name in fields.unread(harmless)]


def are_turns(value: Any) -> bool:
    """Whether a value is a chat turn or a list of chat turns: objects with a `role` or `from` key."""
    turns = value if isinstance(value, list) else [value]
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def _function_tool(function: dict[str, Any]) -> dict[str, Any]:
    """Wraps a bare function schema as OpenAI's format does. Anthropic's `input_schema` becomes its `parameters`."""
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    return {"type": "function", "function": renamed}


def _identifier(value: Any) -> str | None:
    return None if value is None else str(value)


def _source_of(part: Fields) -> Any:
    """Returns the location in the `source` of an image part in Anthropic's format, or None if the part has none."""
    if not isinstance(part.peek("source"), dict):
        return None
    source = Fields(part.take("source"))
    if isinstance(data := source.first("data"), str):
        return f"data:{source.first('media_type') or 'image/png'};base64,{data}"
    if (location := data or source.first("url", "path")) is None:
        raise UserError(f"an image's source of type {source.first('type')!r:.40} has neither data nor a url")
    return location


def _location(value: Any) -> str | bytes:
    if not isinstance(value, str | bytes) or not value:
        raise UserError(f"an image must be a path, bytes, base64 or a data URI, not {value!r:.60}")
    return value


def _own_size(fields: Fields) -> ImageSize | None:
    """Reads and validates the resizing options in a row's image object. Returns None if it has none."""
    sizes = {}
    for key in (each.name for each in dataclasses.fields(ImageSize)):
        if (value := fields.first(key)) is not None:
            if not isinstance(value, int | float) or not 1 <= value < 2**40:
                raise UserError(f"an image's {key} must be a positive number, not {value!r:.40}")
            sizes[key] = int(value)
    return ImageSize(**sizes) if sizes else None


def _as_weight(value: Any) -> float | None:
    """Reads a turn's loss weight: a number or a boolean, or text that spells one, as in a CSV file.

    Returns None for any other value.
    """
    if isinstance(value, str):
        try:
            value = json.loads(value.lower())
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, int | float) else None
