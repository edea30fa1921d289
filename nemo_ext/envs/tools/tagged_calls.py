"""Qwen3.5's form of a tool call: `<function=NAME>` round a `<parameter=KEY>` for each argument, all as bare text."""

import json
import re
from contextlib import suppress
from typing import Any

from nemo_ext.data.limits import is_shallow

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*)", re.DOTALL)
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


def typed(arguments: dict[str, str], schema: dict[str, Any]) -> dict[str, Any]:
    """As the tool's schema wants them. What cannot be read so stays text, for the tool to refuse."""
    values = {}
    for name, text in arguments.items():
        types = _types(schema.get("properties", {}).get(name, {}), schema)
        is_null = "null" in types and text.strip() in ("null", "None")
        values[name] = text if "string" in types and not is_null else _literal(text.strip())
    return values


def _types(field: dict[str, Any], schema: dict[str, Any]) -> set[str]:
    if "$ref" in field:
        field = schema.get("$defs", {}).get(field["$ref"].rpartition("/")[2], {})
    own = field.get("type")
    return set(map(str, own if isinstance(own, list) else [own])).union(
        *(_types(choice, schema) for choice in field.get("anyOf", ()))
    )


def _literal(text: str) -> Any:
    """Qwen3.6 writes JSON, and 3.5 writes Python's True, False and None."""
    with suppress(ValueError, RecursionError):
        if is_shallow(value := json.loads(_PYTHONS.get(text, text))):
            return value
    return text
