"""Answers that are mathematical expressions. math-verify compares them, where its verdict can be trusted."""

import functools
import logging
import re
import signal
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_CPU_SECONDS = 2  # of the process, so that a busy machine does not turn right answers into wrong ones
_LONGEST = 1000  # characters
_TOLERANCE = 1e-5  # relative; math-verify's own is absolute, so all small numbers are equal to it
_NOISE = 1e-100  # what is left of a sum that cancels

_FUNCTIONS = "arcsin|arccos|arctan|sin|cos|tan|cot|sec|csc|log|ln|exp|pi"
_SYMBOLS = {"π": r"\pi ", "\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ", "÷": "/", "∞": r"\infty "}
_SYMBOLS |= {"²": "^2", "³": "^3", "≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "∠": r"\angle ", "**": "^"}
_REWRITES = [
    (re.compile(r"(?:√|(?<![a-z\\])sqrt) ?(?:\(([^()]*)\)|\{([^{}]*)\}|([0-9.]+|[a-z]))"), r"\\sqrt{\1\2\3}"),
    (re.compile(rf"(?<![a-zA-Z\\])({_FUNCTIONS})(?![a-zA-Z])"), r"\\\1 "),
    (re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)e([-+]?\d+)"), r"\1\\times 10^{\2}"),
    (re.compile(r"(?<![\d.^_/])(\d+) (\d+)/(\d+)"), r"\1\\frac{\2}{\3}"),  # 1 1/2
    (re.compile(r"(?<=\d)_\{(\w)\}"), r"_\1 "),
    (re.compile(r"(?<=[\d)]) ?\((?=[-\d ./]+\))"), r"\\cdot("),  # math-verify reads 2(3) as 2 + 3
]
_SIDE_BY_SIDE = re.compile(
    r"[\d)][ }]+[\d.]|\) ?\d|\d ?\{\d|(?:^|[^\w}^_\] ]) ?\{[^{}]*\} ?\{"
)  # math-verify adds such numbers up
# A time of day, a date, or a number in another base. math-verify reads a ratio, a difference, and the digits alone.
_NO_EXPRESSION = re.compile(r"^\d\d?:[0-5]\d$|^\d{4}([-/])\d\d?\1\d\d?$|^\d\d?([-/])\d\d?\2\d{4}$|\d_")
_WORD = re.compile(r"\\[a-zA-Z]+|([a-zA-Z]{3,}|[A-Z]{2,})")  # math-verify multiplies the letters, in any order
_SHORT_FORMS = re.compile(r"\\[dt]?frac ?\d ?\d|\\log_ ?\{?\d+\}? ?\d|\^\{?\d+\}? ?\(?\d|\\sqrt\[\d\]")


class TooCostly(BaseException):
    """Not an Exception, since sympy and math-verify catch those and go on."""


def same_expression(given: str, truth: str) -> bool:
    """Both are plain text. Raises TooCostly if it cannot tell in time."""
    if len(given) > max(_LONGEST, 2 * len(truth)):
        return False
    given, truth = _as_latex(given), _as_latex(truth)
    if _NO_EXPRESSION.search(given) or _NO_EXPRESSION.search(truth):
        return given == truth
    if "=" in given and "=" not in truth:  # math-verify looks only at the last side of 80 = 90, or of 2x = 12
        return all(same_expression(side, truth) for side in given.split("="))
    if _is_ambiguous(given) or _is_ambiguous(truth) or _words(given) != _words(truth):
        return False
    settings = _strict_settings()
    with _cpu_limit():
        parsed_given, parsed_truth = (_parse(f"${text}$", **settings) for text in (given, truth))
        if not (parsed_given and parsed_truth) or _are_different_numbers(parsed_given[0], parsed_truth[0]):
            return False
        return _verify(parsed_truth, parsed_given)


def same_for_math_verify(given: str, truth: str) -> bool:
    """math-verify's own verdict, with all its leniency. Raises TooCostly."""
    _strict_settings()
    with _cpu_limit():
        return _verify(*(_parse(f"\\boxed{{{text.strip('$ ')}}}") for text in (truth, given)))


def _as_latex(text: str) -> str:
    for symbol, latex in _SYMBOLS.items():
        text = text.replace(symbol, latex)
    text = re.sub("[¼-¾⅐-⅞]", _as_fraction, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return " ".join(text.split())


def _as_fraction(character: re.Match) -> str:
    top, bottom = unicodedata.normalize("NFKC", character[0]).split("\N{FRACTION SLASH}")
    return f"\\frac{{{top}}}{{{bottom}}}"


def _is_ambiguous(latex: str) -> bool:
    return not latex or _SIDE_BY_SIDE.search(_SHORT_FORMS.sub("x", latex)) is not None


def _words(latex: str) -> set[str]:
    latex = re.sub(r"\\(?:begin|end|mathbb|operatorname)\{\w+\}", "", latex)
    return {word for word in _WORD.findall(latex) if word and word != "and"}


@functools.cache
def _strict_settings() -> dict[str, Any]:
    """Imports math-verify, which is slow, and has it parse once, so that neither counts against an answer."""
    from math_verify.parser import LatexExtractionConfig, NormalizationConfig

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-outs are off
    # With units on, it takes the h off 3h.
    cleaning = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
    settings = {
        "extraction_config": [LatexExtractionConfig(normalization_config=cleaning)],
        "fallback_mode": "no_fallback",
        "extraction_mode": "first_match",
    }
    _verify(_parse(r"$\frac{\sqrt{8}}{2}x^2$", **settings), _parse(r"$\sqrt{2}x \cdot x$", **settings))
    return settings


def _parse(text: str, **settings: Any) -> list[Any]:
    import math_verify

    return math_verify.parse(text, parsing_timeout=None, **settings)


def _verify(truth: list[Any], given: list[Any]) -> bool:
    import math_verify

    return bool(math_verify.verify(truth, given, timeout_seconds=None))


def _are_different_numbers(given: Any, truth: Any) -> bool:
    """Far quicker than a symbolic comparison, and stricter about small numbers."""
    if getattr(given, "is_Relational", False) != getattr(truth, "is_Relational", False):  # x = 5 and 5
        given, truth = (getattr(each, "rhs", each) for each in (given, truth))
    if not all(getattr(each, "is_number", False) for each in (given, truth)):
        return False
    try:
        one, other = complex(given), complex(truth)
    except (ArithmeticError, TypeError, ValueError):
        return False
    return abs(one - other) > _TOLERANCE * abs(other) + _NOISE


@contextmanager
def _cpu_limit() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise TooCostly

    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS, 0.2)  # again and again, in case one is swallowed
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
