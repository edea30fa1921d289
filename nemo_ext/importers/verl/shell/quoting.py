"""Splits bash source text into words, and words into quoted strings, expansions and plain characters.

tree-sitter's grammar splits some common words wrongly, such as `$A/$B-c`. So tree-sitter is used only to find the
statements, and this module splits them.
"""

import re
from collections.abc import Iterator

from nemo_ext.core.errors import UserError

_SIMPLE = re.compile(r"\\.|\$[A-Za-z_]\w*|\$[0-9@*#?$!]", re.DOTALL)
_SINGLE_QUOTED = re.compile(r"'[^']*'|\$'(?:[^'\\]|\\.)*'")
_CLOSERS = {'"': '"', "`": "`", "${": "}", "$(": ")"}


def parts(text: str, in_quotes: bool = False) -> Iterator[str]:
    """Splits shell text into parts, each a quoted string, an expansion, a backslash escape or one plain character.

    `in_quotes` says that the text is inside double quotes, where a single quote is a plain character.
    """
    start = 0
    while start < len(text):
        end = _end_of_part(text, start, in_quotes)
        yield text[start:end]
        start = end


def split_words(text: str) -> list[str]:
    """Splits shell text into words at unquoted white space, and drops comments. The words keep their quotes."""
    words, start = [""], 0
    while start < len(text):
        if text[start] == "#" and not words[-1]:
            start += len(text[start:].partition("\n")[0])
            continue
        end = _end_of_part(text, start, in_quotes=False)
        if text[start] in " \t\n":
            words.append("")
        else:
            words[-1] += text[start:end]
        start = end
    return [word for word in words if word]


def _end_of_part(text: str, start: int, in_quotes: bool) -> int:
    """Returns the index just past the quoted string, expansion, escape or plain character that begins at `start`."""
    if found := _SIMPLE.match(text, start):
        return found.end()
    if not in_quotes and (found := _SINGLE_QUOTED.match(text, start)):
        return found.end()
    for opener, closer in _CLOSERS.items():
        if text.startswith(opener, start):
            is_quoted = opener == '"' or (in_quotes and opener == "${")
            return _after(closer, text, start + len(opener), is_quoted)
    return start + 1


def _after(closer: str, text: str, start: int, in_quotes: bool) -> int:
    """Returns the index just past the next `closer`, skipping nested quotes and expansions.

    Raises UserError if there is no such closing character.
    """
    place = start
    while place < len(text):
        if text[place] == closer:
            return place + 1
        if closer == ")" and text[place] == "(":
            place = _after(")", text, place + 1, in_quotes)
        else:
            place = _end_of_part(text, place, in_quotes)
    raise UserError(f"a closing {closer} is missing after {text[start : start + 40]!r}")
