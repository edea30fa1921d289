"""Qwen3.5's form of a tool call: `<function=NAME>` round a `<parameter=KEY>` for each argument, all as bare text."""

import json
import re
from contextlib import suppress
from typing import Any

from nemo_ext.data.limits import is_shallow

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*)", re.DOTALL)
_DEEPEST = 6  # references and alternatives within each other
_PYTHONS = {"True": "true", "False": "false", "None": "null"}


def tagged_call(body: str) -> tuple[str, dict[str, str]] | None:
    """The tool's name and its arguments, or None if the tags are not in order."""
    if not (function := _FUNCTION.fullmatch(body)):
        return None
    *parameters, rest = function[2].split("</parameter>")
    arguments = {}
    for text in parameters:
        parameter = _PARAMETER.fullmatch(text)
        if not parameter or parameter[1].strip() in arguments or "\n<parameter=" in parameter[2]:
            return None
        arguments[parameter[1].strip()] = parameter[2].removesuffix("\n")
    return None if rest.strip() else (function[1].strip(), arguments)


def typed(arguments: dict[str, str], schema: Any) -> dict[str, Any]:
    """As the tool's JSON schema wants them. What cannot be read so stays text, for the tool to refuse."""
    values = {}
    for name, text in arguments.items():
        types = _types(_at(schema, "properties", name), schema, _DEEPEST)
        is_null = "null" in types and text.strip() in ("null", "None")
        values[name] = text if "string" in types and not is_null else _literal(text.strip())
    return values


def _types(field: Any, schema: Any, depth: int) -> set[str]:
    """An agent's schema may be of any shape, and may refer to itself."""
    if not isinstance(field, dict) or not depth:
        return set()
    types = set(map(str, _listed(field.get("type"))))
    for value in _listed(field.get("enum")) + ([field["const"]] if "const" in field else []):
        types.add("string" if isinstance(value, str) else "null" if value is None else "other")
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(field.get(key))]
    if "$ref" in field:
        inner.append(_at(schema, *str(field["$ref"]).split("/")[1:]))
    return types.union(*(_types(each, schema, depth - 1) for each in inner))


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _literal(text: str) -> Any:
    """Qwen3.6 writes JSON, and 3.5 writes Python's True, False and None."""
    with suppress(ValueError, RecursionError):
        if is_shallow(value := json.loads(_PYTHONS.get(text, text))):
            return value
    return text
