"""Evaluates bash's test expressions, `[ … ]` and `[[ … ]]`, without looking at any file."""

import fnmatch
import operator
import re

from nemo_ext.importers.verl.placeholders import is_known

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_FILE_TESTS = ("-e", "-f", "-d", "-s", "-r", "-w", "-x")


def evaluate_test(words: list[str], has_patterns: bool) -> tuple[bool, bool]:
    """Evaluates the expanded words of a bash test, and returns the result and whether that result is certain.

    The result is a guess if it depends on a file, which is assumed to exist, or on an unknown value, which is assumed
    to match nothing. An unsupported test is guessed to fail. With `has_patterns`, the right side of a string comparison
    is a glob pattern, as in `[[ … ]]`.
    """
    for signs, combine in ((("||", "-o"), any), (("&&", "-a"), all)):
        depth = 0
        for place, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in signs and depth == 0 and 0 < place < len(words) - 1:
                sides = [evaluate_test(side, has_patterns) for side in (words[:place], words[place + 1 :])]
                if (combine is any, True) in sides:  # one side that is certain can settle the result
                    return combine is any, True
                return combine(result for result, _ in sides), all(is_certain for _, is_certain in sides)
    is_certain = all(map(is_known, words))
    match words:
        case ["!", *rest] if rest:
            result, is_certain = evaluate_test(rest, has_patterns)
            return not result, is_certain
        case ["(", *inner, ")"]:
            return evaluate_test(inner, has_patterns)
        case [] | [_]:
            return any(words), is_certain
        case ["-n" | "-z" as sign, value]:
            return bool(value) == (sign == "-n"), is_certain
        case [sign, _] if sign in _FILE_TESTS:
            return True, False
        case [left, "=" | "==" | "!=" as sign, right]:
            is_same = fnmatch.fnmatchcase(left, right) if has_patterns else left == right
            return is_same == (sign != "!="), is_certain
        case [left, sign, right] if sign in _NUMERIC and all(re.fullmatch(r"-?\d+", each) for each in (left, right)):
            return _NUMERIC[sign](int(left), int(right)), True
    return False, False
