"""Expands shell words as bash does: quotes, variables, arithmetic, command substitution and word splitting.

Only the script's own variables are used. Globs and braces are not expanded. A value that cannot be worked out becomes a
placeholder (see `unknown`).
"""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass

from nemo_ext.importers.verl.placeholders import is_known, unknown, unset, without_unset
from nemo_ext.importers.verl.shell.arithmetic import calculate
from nemo_ext.importers.verl.shell.quoting import parts, split_words

_PARAMETER = re.compile(r"(#(?=.))?([A-Za-z_]\w*|\d+|[@*#])(?:\[([^\]]+)\])?(.*)", re.DOTALL)
_DEFAULT = re.compile(r"(:?)([-=+?])(.*)", re.DOTALL)
_TRIM = re.compile(r"(##?|%%?)(.*)", re.DOTALL)
_REPLACE = re.compile(r"(//?)((?:\\.|[^/*?\[#%])+)(?:/(.*))?", re.DOTALL)
_SLICE = re.compile(r":(\d+)(?::(\d+))?")
_CASES = {",,": str.lower, "^^": str.upper}


@dataclass(frozen=True)
class _Piece:
    """A fragment of an expanded shell word, before word splitting."""

    text: str
    splits: bool = False  # whether word splitting applies, as it does to an unquoted expansion
    starts_a_word: bool = False  # true for each element of an array after the first


class WordExpander:
    """Holds a shell script's variables, and expands words with them as bash would.

    Each variable is a list of strings, so that arrays and scalars are stored alike, and `@` holds the positional
    arguments. `output_of` returns the output of the command in a command substitution.
    """

    def __init__(self, variables: dict[str, list[str]], output_of: Callable[[str], str]) -> None:
        self.variables, self._output_of = variables, output_of
        self.defaulted: set[str] = set()  # the unset variables for which a default, as in ${A:-b}, was used

    def expand(self, source: str) -> list[str]:
        """Expands shell text, with word splitting, and returns the list of arguments that a command would receive."""
        return [field for word in split_words(source) for field in _fields(self._pieces(word, in_quotes=False))]

    def string(self, word: str, in_quotes: bool = False) -> str:
        """Expands one shell word into a single string without word splitting, as on the right of an assignment."""
        return "".join(" " * piece.starts_a_word + piece.text for piece in self._pieces(word, in_quotes))

    def number(self, expression: str) -> int | None:
        """Returns the value of a shell arithmetic expression, or None if it cannot be worked out."""
        return calculate(self.string(expression), lambda name: "".join(self.variables.get(name, [])[:1]))

    def _pieces(self, word: str, in_quotes: bool) -> list[_Piece]:
        """Removes a word's quotes and escapes, performs its expansions, and returns the resulting fragments."""
        pieces = []
        for part in parts(word, in_quotes):
            if len(part) == 1:
                pieces.append(_Piece(part))
            elif part[0] == "\\":
                pieces.append(_Piece(part if in_quotes and part[1] not in '$`"\\' else part[1]))
            elif part[0] == "'":
                pieces.append(_Piece(part[1:-1]))
            elif part[0] == '"':
                pieces += self._pieces(part[1:-1], in_quotes=True) if part != '""' else [_Piece("")]
            else:
                pieces += self._expansion(part, in_quotes)
        return pieces

    def _expansion(self, part: str, in_quotes: bool) -> list[_Piece]:
        """Expands one variable, arithmetic expression, command substitution or `$'…'` string into fragments."""
        if part.startswith("$'"):
            return [_Piece(unknown(part) if "\\" in part else part[2:-1])]
        if part.startswith("$(("):
            number = self.number(part[3:-2])
            return [_Piece(unknown(part) if number is None else str(number))]
        if part.startswith(("$(", "`")):
            command = part[2:-1] if part[0] == "$" else part[1:-1]
            return [_Piece(self._output_of(command), splits=not in_quotes)]
        found = _PARAMETER.fullmatch(part[2:-1] if part[1] == "{" else part[1:])
        if found is None:
            return [_Piece(unknown(part))]
        counts, name, index, operation = found.groups()
        is_list = name in ("@", "*") or index in ("@", "*")
        values = self._values(name, index, is_list)
        if default := _DEFAULT.fullmatch(operation):
            if (pieces := self._default(name, values, default, in_quotes)) is not None:
                return pieces
        elif operation and is_list:
            bounds = _SLICE.fullmatch(operation)
            values = _sliced(["", *values] if name in "@*" else values, bounds) if bounds else [unknown(part)]
        elif operation and values:
            values = [self._edited(values[0], operation, part)]
        if counts and is_list:
            values = [str(len(values))]
        elif counts:
            values = [str(len(values[0])) if values and is_known(values[0]) else unknown(part)]
        elif not values and not is_list:
            values = [unset(name)]
        elif "*" in (name, index):
            values = [" ".join(values)]
        return [_Piece(value, not in_quotes, starts_a_word=place > 0) for place, value in enumerate(values)]

    def _values(self, name: str, index: str | None, is_list: bool) -> list[str]:
        """Returns a shell variable's values: all if `is_list`, otherwise one. The list is empty if it is unset."""
        if name == "#":
            return [str(len(self.variables["@"]))]
        if name.isdigit() and name != "0":
            return self.variables["@"][int(name) - 1 : int(name)]
        values = self.variables.get("@" if name == "*" else name, [])
        if is_list:
            return values
        place = self.number(index) if index else 0
        return [unknown(f"${{{name}[{index}]}}")] if place is None else values[place:][:1]

    def _default(self, name: str, values: list[str], form: re.Match[str], in_quotes: bool) -> list[_Piece] | None:
        """Expands `${A:-b}`, `${A:=b}`, `${A:+b}` or `${A:?b}`, with or without the colon.

        Returns None if the result is the variable's own value.
        """
        colon, sign, word = form.groups()
        is_set = bool(without_unset("".join(values))) if colon else bool(values)
        if sign == "?" or is_set != (sign == "+"):
            return [_Piece("", not in_quotes)] if sign == "+" else None
        if not values:
            self.defaulted.add(name)
        if sign == "=":
            self.variables[name] = [self.string(word, in_quotes)]
            return [_Piece(self.variables[name][0], not in_quotes)]
        pieces = [_Piece("", not in_quotes)]
        for part in parts(word, in_quotes):
            pieces += [_Piece(part, not in_quotes)] if part.isspace() else self._pieces(part, in_quotes)
        return pieces

    def _edited(self, value: str, operation: str, source: str) -> str:
        """Applies a bash parameter expansion's operation to `value`: a change of case, trim, replacement or substring.

        Returns a placeholder for `source` if the value is unknown or the operation is not supported.
        """
        # `##*/` takes the last component of a path, which may be known even if the start of the path is not.
        if not is_known(value) and operation != "##*/":
            return unknown(source)
        if operation in _CASES:
            return _CASES[operation](value)
        if found := _TRIM.fullmatch(operation):
            return _trimmed(value, found[1], self.string(found[2]))
        if found := _REPLACE.fullmatch(operation):
            return value.replace(self.string(found[2]), self.string(found[3] or ""), 1 if found[1] == "/" else -1)
        if found := _SLICE.fullmatch(operation):
            return "".join(_sliced(list(value), found))
        return unknown(source)


def _sliced(items: list[str], bounds: re.Match[str]) -> list[str]:
    """Returns the items that the `:offset:length` of a bash parameter expansion selects."""
    rest = items[int(bounds[1]) :]
    return rest[: int(bounds[2])] if bounds[2] else rest


def _trimmed(value: str, sign: str, pattern: str) -> str:
    """Removes the shortest prefix (`#`) or suffix (`%`) that matches a glob, or the longest for `##` and `%%`."""
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(sign) == 2 else lengths:
        cut = length if sign[0] == "#" else len(value) - length
        removed, kept = (value[:cut], value[cut:]) if sign[0] == "#" else (value[cut:], value[:cut])
        if fnmatch.fnmatchcase(removed, pattern):
            return kept
    return value


def _fields(pieces: list[_Piece]) -> list[str]:
    """Performs bash's word splitting: joins fragments into arguments, and splits unquoted expansions at white space."""
    fields: list[str] = []
    is_open = False
    for piece in pieces:
        chunks = re.split(r"[ \t\n]+", piece.text) if piece.splits else [piece.text]
        for place, chunk in enumerate(chunks):
            if place > 0 or piece.starts_a_word:
                is_open = False
            if not chunk and piece.splits:
                continue
            if is_open:
                fields[-1] += chunk
            else:
                fields.append(chunk)
                is_open = True
    return fields
