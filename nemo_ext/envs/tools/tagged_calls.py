"""Parses Qwen3.5's tool calls, in which `<function=NAME>` encloses a `<parameter=KEY>` tag for each argument.

Every value is written as bare text, so its type has to come from the tool's JSON schema.
"""

import json
import re
from contextlib import suppress
from typing import Any

from nemo_ext.data.limits import is_shallow

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*)", re.DOTALL)
_MAX_SCHEMA_DEPTH = 6  # how many levels of nested references and unions in a schema are followed
_EMPTY_TEXT = "empty text"  # listed among a field's types if "" is one of its values
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


def tagged_call(body: str) -> tuple[str, dict[str, str]] | None:
    """Parses a `<function=NAME>` tool call into the tool's name and its arguments as text. None if it is malformed."""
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


def convert_argument_types(arguments: dict[str, str], schema: Any) -> dict[str, Any]:
    """Converts a tool call's arguments from text to the types that the tool's JSON schema declares.

    A value that cannot be converted stays text, so that the tool's own validation rejects it. An empty tag
    stands for an optional parameter's default, or else for null, unless empty text is a value of that parameter.
    """
    values = {}
    for name, text in arguments.items():
        field = _at(schema, "properties", name)
        types = _types(field, schema, _MAX_SCHEMA_DEPTH)
        if field is not None and not text.strip() and _EMPTY_TEXT not in types:
            if name not in _listed(_at(schema, "required")):
                continue
            text = "null" if "null" in types else text
        is_null = "null" in types and text.strip() in ("null", "None")
        values[name] = text if "string" in types and not is_null else _literal(text.strip())
    return values


def _types(field: Any, schema: Any, depth: int) -> set[str]:
    """Returns the JSON types that a field of the schema allows, following references and unions to `depth` levels.

    A schema from a user's agent may be malformed or recursive, so nothing is assumed about its shape.
    """
    if not isinstance(field, dict) or not depth:
        return set()
    types = set(map(str, _listed(field.get("type"))))
    values = _listed(field.get("enum")) + ([field["const"]] if "const" in field else [])
    if "" in values or ("string" in types and not (values or field.get("minLength") or field.get("format"))):
        types.add(_EMPTY_TEXT)
    for value in values:
        types.add("string" if isinstance(value, str) else "null" if value is None else "other")
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(field.get(key))]
    if "$ref" in field:
        inner.append(_at(schema, *str(field["$ref"]).split("/")[1:]))
    return types.union(*(_types(each, schema, depth - 1) for each in inner))


def _at(value: Any, *keys: str) -> Any:
    """Looks up a path of keys in nested dicts. Returns None if the path does not exist."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _literal(text: str) -> Any:
    """Parses text as a JSON value or as Python's True, False or None. Returns the text itself if it is neither.

    Qwen3.6 writes JSON, whereas Qwen3.5 writes those three Python literals.
    """
    with suppress(ValueError, RecursionError):
        if is_shallow(value := json.loads(_PYTHON_LITERALS.get(text, text))):
            return value
    return text
