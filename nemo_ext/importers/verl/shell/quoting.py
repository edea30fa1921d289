"""Finds where quotes and expansions end.

tree-sitter's grammar splits some common words wrongly, such as `$A/$B-c`, so it only delimits the statements.
"""

import re
from collections.abc import Iterator

from nemo_ext.core.errors import UserError

_SIMPLE = re.compile(r"\\.|\$[A-Za-z_]\w*|\$[0-9@*#?$!]", re.DOTALL)
_SINGLE_QUOTED = re.compile(r"'[^']*'|\$'(?:[^'\\]|\\.)*'")
_CLOSERS = {'"': '"', "`": "`", "${": "}", "$(": ")"}


def parts(text: str, in_quotes: bool = False) -> Iterator[str]:
    """Each is a quoted string, an expansion, an escape or one plain character."""
    start = 0
    while start < len(text):
        end = _end_of_part(text, start, in_quotes)
        yield text[start:end]
        start = end


def split_words(text: str) -> list[str]:
    """At white space that is not quoted, leaving out comments. The words keep their quotes."""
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
    place = start
    while place < len(text):
        if text[place] == closer:
            return place + 1
        if closer == ")" and text[place] == "(":
            place = _after(")", text, place + 1, in_quotes)
        else:
            place = _end_of_part(text, place, in_quotes)
    raise UserError(f"a closing {closer} is missing after {text[start : start + 40]!r}")
