"""Parses the values of Hydra's `key=value` command-line overrides: scalars, quoted strings, lists and dicts."""

import re
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.importers.verl.placeholders import for_display

OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.@/-]*)=(.*)", re.DOTALL)
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)
_BARE = re.compile(r"(?:\$\{[^}]*\}|\\.|[^,\]}])*")
_BARE_KEY = re.compile(r"(?:\\.|[^:,\]}])*")
_INTEGER = re.compile(r"[+-]?(0|[1-9](_?\d)*)")
_FLOAT = re.compile(r"[+-]?((\d(_?\d)*)?\.\d+|\d+\.|\d+(?=e))(e[+-]?\d+)?|[+-]?inf", re.IGNORECASE)
_NAMED = {"true": True, "false": False, "null": None}


def parse_value(text: str) -> Any:
    """Parses the value of a Hydra override (the text after `=`) into a Python scalar, list or dict.

    Interpolations such as `${a.b}` stay in their strings, unresolved. Raises UserError if Hydra would not accept the
    text as one value.
    """
    value, rest = _value(text)
    if rest:
        raise UserError(f"{for_display(text)} is not one value; quote it if it is text")
    return value


def _value(text: str) -> tuple[Any, str]:
    """Parses the value at the start of `text`, and returns it with the text that follows it."""
    text = text.lstrip()
    if text.startswith("["):
        return _items(text[1:], "]")
    if text.startswith("{"):
        pairs, rest = _items(text[1:], "}")
        return dict(pairs), rest
    return _scalar(text, _BARE)


def _items(text: str, closer: str) -> tuple[list[Any], str]:
    """Parses a list's items, or a dict's key-value pairs, up to `closer`. Returns them with the text that follows."""
    items: list[Any] = []
    while not (text := text.lstrip()).startswith(closer):
        if items:
            text = _after(",", text, closer)
        if closer == "}":
            key, text = _scalar(text.lstrip(), _BARE_KEY)
            value, text = _value(_after(":", text, closer))
            items.append((str(key), value))
        else:
            value, text = _value(text)
            items.append(value)
    return items, text[1:].lstrip()


def _after(sign: str, text: str, closer: str) -> str:
    """Returns `text` without the separator `sign` at its start. Raises UserError if the separator is missing."""
    if not text.startswith(sign):
        raise UserError(f"a `{sign}` or a closing `{closer}` is missing")
    return text[1:]


def _scalar(text: str, bare: re.Pattern[str]) -> tuple[Any, str]:
    """Parses the string, number, boolean or null at the start of `text`, and returns it with the text that follows.

    `bare` matches as far as an unquoted scalar extends.
    """
    if found := _QUOTED.match(text):
        return found[0][1:-1].replace(f"\\{text[0]}", text[0]), text[found.end() :].lstrip()
    found = bare.match(text)
    end = found.end() if found else 0
    word, rest = text[:end].strip(), text[end:]
    if word.lower() in _NAMED:
        return _NAMED[word.lower()], rest
    if _INTEGER.fullmatch(word):
        return int(word), rest
    if _FLOAT.fullmatch(word):
        return float(word), rest
    return re.sub(r"\\([\\()\[\]{}:=, ])", r"\1", word), rest
