"""Rewrites turns whose content holds reasoning, tool calls or tool results into OpenAI's format.

Anthropic's messages are of this kind, and so are LLaMA-Factory's `function_call` turns.
"""

import itertools
import json
import re
from contextlib import suppress
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import Fields, column_key
from nemo_ext.data.values import as_text, parse_if_json, parse_json

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING = ("reasoning", "thinking", "reasoning_text", "redacted_thinking")
_CALL = ("tool_use", "tool_call", "function_call")
_RESULT = ("tool_result",)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_JSON_START = re.compile(r'(?:\[\s*)?\{\s*"')
_MOST_STARTS = 100  # the most places in a turn at which its call is looked for


def in_openais_form(turn: Any, warnings: list[str]) -> list[Any]:
    """Returns the turns that one turn of a row stands for: a tool turn for each result in it, and then the turn itself.

    Its parts that hold reasoning or tool calls become `reasoning_content` and `tool_calls`. What cannot be read adds to
    `warnings`.
    """
    fields = Fields(turn, "each turn")
    key = fields.first_key("content", "value")
    content = fields.peek(key) if key else None
    parts: list[Any] = content if isinstance(content, list) else [content]
    reasoning, calls, results = ([part for part in parts if _type(part) in of] for of in (_REASONING, _CALL, _RESULT))
    if not (reasoning or calls or results) or str(fields.first("role", "from")).lower() in _CALL:
        return [turn]
    others = [part for part in parts if _type(part) not in (*_REASONING, *_CALL, *_RESULT)]
    changed = {column_key(str(name)): value for name, value in turn.items() if value is not None} | {key: others}
    if reasoning:
        thoughts = [as_text(changed.pop(name), name) for name in REASONING_KEYS if name in changed]
        thoughts += [_thought(part, warnings) for part in reasoning]
        changed["reasoning_content"] = "\n\n".join(filter(None, thoughts))
    if calls:
        changed["tool_calls"] = [*(fields.first("tool_calls") or ()), *map(_call, calls)]
    return [*map(_result, results), *([changed] if others or reasoning or calls else [])]


def words_and_calls(text: str, role: str) -> tuple[str, Any]:
    """Splits the text of a turn with a `role` such as `function_call` into its reasoning and words, and its calls.

    The calls are the JSON at the end of the text, or in its `<tool_call>` tags. Raises `UserError` if there are none.
    """
    thought, closing, rest = text.partition("</think>") if text.lstrip()[:1] not in "[{" else ("", "", text)
    thought, rest = (thought + closing, rest.rstrip()) if closing else ("", text.rstrip())
    try:
        if not _JSON_START.match(rest.lstrip()):
            if "</tool_call>" in rest and (tagged := _TAGGED_CALL.findall(rest)):
                return (thought + _TAGGED_CALL.sub("", rest)).strip(), list(map(parse_if_json, tagged))
            for start in itertools.islice(_JSON_START.finditer(rest), _MOST_STARTS):
                with suppress(ValueError, RecursionError):
                    if json.JSONDecoder().raw_decode(rest, start.start())[1] == len(rest):
                        return (thought + rest[: start.start()]).strip(), parse_json(rest[start.start() :])
        return thought.strip(), parse_if_json(rest)
    except UserError as error:
        raise UserError(f"a {role} turn must end with its call as JSON, and has {error}") from None


def _type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _thought(part: dict[str, Any], warnings: list[str]) -> str:
    """Returns the text of a part that holds reasoning, which some formats give as a list of parts again."""
    fields = Fields(part)
    given = fields.first("thinking", "reasoning", "text", "value", "content", "summary")
    if given is None and fields.first_key("data", "encrypted_content"):
        warnings.append("a turn's reasoning is encrypted, and is not read")
    pieces = given if isinstance(given, list) else [] if given is None else [given]
    texts = (Fields(piece).first("text") or "" if isinstance(piece, dict) else piece for piece in pieces)
    return "\n\n".join(as_text(text, "reasoning") for text in texts)


def _call(part: dict[str, Any]) -> Any:
    """Returns the tool call in a part, which has either the call's own keys or its JSON under `value`."""
    return parse_if_json(Fields(part).first("value")) or part


def _result(part: dict[str, Any]) -> dict[str, Any]:
    """Converts a part that holds a tool's result to a tool turn. Unknown keys stay, so that a warning names them."""
    turn = {"role": "tool", "content": "", "tool_call_id": part.get("tool_use_id")}
    known = ("type", "tool_use_id", "cache_control")
    return turn | {name: value for name, value in part.items() if name not in known and value not in (None, False)}
