"""Compares mathematical expressions with math-verify, guarding against the cases in which it accepts wrong answers."""

import functools
import logging
import math
import re
import signal
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_CPU_SECONDS = 2  # CPU time and not wall time, so that a busy machine does not turn right answers into wrong ones
_LONGEST = 1000  # characters
_TOLERANCE = 1e-5  # relative; math-verify's tolerance is absolute, so it finds all very small numbers equal
_NOISE = 1e-100  # absolute tolerance for the rounding error of a sum that cancels to 0

_FUNCTIONS = "arcsin|arccos|arctan|sin|cos|tan|cot|sec|csc|log|ln|exp|pi"
_SYMBOLS = {"π": r"\pi ", "\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ", "÷": "/", "∞": r"\infty "}
_SYMBOLS |= {"²": "^2", "³": "^3", "≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "∠": r"\angle ", "**": "^"}
_REWRITES = [
    (re.compile(r"(?:√|(?<![a-z\\])sqrt) ?(?:\(([^()]*)\)|\{([^{}]*)\}|([0-9.]+|[a-z]))"), r"\\sqrt{\1\2\3}"),
    (re.compile(rf"(?<![a-zA-Z\\])({_FUNCTIONS})(?![a-zA-Z])"), r"\\\1 "),
    (re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)e([-+]?\d+)"), r"\1\\times 10^{\2}"),
    (re.compile(r"(?<![\d.^_/])(\d+) (\d+)/(\d+)"), r"\1\\frac{\2}{\3}"),  # a mixed number, such as 1 1/2
    (re.compile(r"(?<=\d)_\{(\w)\}"), r"_\1 "),
    (re.compile(r"(?<=[\d)]) ?\((?=[-\d ./]+\))"), r"\\cdot("),  # math-verify reads 2(3) as 2 + 3
]
# Numbers with no operator between them, such as "6 7", which math-verify adds up.
_SIDE_BY_SIDE = re.compile(r"[\d)][ }]+[\d.]|\) ?\d|\d ?\{\d|(?:^|[^\w}^_\] ]) ?\{[^{}]*\} ?\{")
# A time of day, a date, or a number in another base. These are compared as text, because math-verify would read them
# as a ratio, a difference, and the digits without their base.
_NO_EXPRESSION = re.compile(r"^\d\d?:[0-5]\d$|^\d{4}([-/])\d\d?\1\d\d?$|^\d\d?([-/])\d\d?\2\d{4}$|\d_")
# A word. math-verify reads one as a product of its letters, and so would accept an anagram.
_WORD = re.compile(r"\\[a-zA-Z]+|([a-zA-Z]{3,}|[A-Z]{2,})")
_CALCULATED = re.compile(r"\\(?:[dt]?frac|sqrt|pi)|\d ?[/^]")
# LaTeX in which adjacent digits are not ambiguous, such as \frac12.
_SHORT_FORMS = re.compile(r"\\[dt]?frac ?\d ?\d|\\log_ ?\{?\d+\}? ?\d|\^\{?\d+\}? ?\(?\d|\\sqrt\[\d\]")


class TooCostly(BaseException):
    """Raised when comparing two expressions exceeds the limit on CPU time.

    It is a BaseException, because sympy and math-verify would catch an Exception and continue.
    """


def same_expression(given: str, truth: str) -> bool:
    """Whether two mathematical expressions are equal, by a stricter test than math-verify's own.

    Both must already be free of markup such as Markdown and maths delimiters. Raises `TooCostly` if the comparison
    exceeds the limit on CPU time.
    """
    if len(given) > max(_LONGEST, 2 * len(truth)):
        return False
    given, truth = _as_latex(given), _as_latex(truth)
    if _NO_EXPRESSION.search(given) or _NO_EXPRESSION.search(truth):
        return given == truth
    if "=" in given and "=" not in truth:  # math-verify looks only at the last side of 80 = 90, or of 2x = 12
        return all(same_expression(side, truth) for side in given.split("="))
    if _is_ambiguous(given) or _is_ambiguous(truth) or _words(given) != _words(truth):
        return False
    if _mixes_up_or_with_and(given, truth):
        return False
    settings = _strict_settings()
    with _cpu_limit():
        parsed_given, parsed_truth = (_parse(f"${text}$", **settings) for text in (given, truth))
        if not (parsed_given and parsed_truth) or _are_different_numbers(parsed_given[0], parsed_truth[0]):
            return False
        return _verify(parsed_truth, parsed_given)


def numeric_value(text: str) -> float | None:
    r"""Returns the value of a number that is written as a fraction, a root or a power, such as \frac{1}{2}, or None.

    The text must already be free of markup. Raises `TooCostly` if the work exceeds the limit on CPU time.
    """
    if len(text) > _LONGEST or not _CALCULATED.search(latex := _as_latex(text)):
        return None
    if _NO_EXPRESSION.search(latex) or _is_ambiguous(latex) or _words(latex):
        return None
    settings = _strict_settings()
    with _cpu_limit(), suppress(ArithmeticError, TypeError, ValueError, IndexError):
        parsed = _parse(f"${latex}$", **settings)[0]
        if getattr(parsed, "is_number", False) and math.isfinite(value := float(parsed)):
            return value
    return None


def same_for_math_verify(given: str, truth: str) -> bool:
    """Whether math-verify finds two answers equal with its own lenient defaults.

    Raises `TooCostly` if the comparison exceeds the limit on CPU time.
    """
    _strict_settings()
    with _cpu_limit():
        return _verify(*(_parse(f"\\boxed{{{text.strip('$ ')}}}") for text in (truth, given)))


def found_by_math_verify(response: str, truth: str) -> bool:
    """Whether math-verify, searching a whole response as its `math_metric` does, finds the true answer there.

    Raises `TooCostly` if that exceeds the limit on CPU time.
    """
    from math_verify.parser import ExprExtractionConfig, LatexExtractionConfig

    _strict_settings()
    with _cpu_limit():
        given = _parse(response, extraction_config=(ExprExtractionConfig(), LatexExtractionConfig()))
        return _verify(_parse(f"\\boxed{{{truth}}}", extraction_config=(LatexExtractionConfig(),)), given)


def _as_latex(text: str) -> str:
    """Rewrites Unicode symbols and plain-text maths, such as √2 or 1e5, as LaTeX that math-verify parses correctly."""
    for symbol, latex in _SYMBOLS.items():
        text = text.replace(symbol, latex)
    text = re.sub("[¼-¾⅐-⅞]", _as_fraction, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return " ".join(text.split())


def _as_fraction(character: re.Match) -> str:
    """Rewrites a Unicode fraction, such as ½, as LaTeX."""
    top, bottom = unicodedata.normalize("NFKC", character[0]).split("\N{FRACTION SLASH}")
    return f"\\frac{{{top}}}{{{bottom}}}"


def _is_ambiguous(latex: str) -> bool:
    """Whether the expression is empty, or has numbers side by side, which math-verify would wrongly add up."""
    return not latex or _SIDE_BY_SIDE.search(_SHORT_FORMS.sub("x", latex)) is not None


def _mixes_up_or_with_and(*pair: str) -> bool:
    """Whether only one of two expressions has "or", and it matters: math-verify reads both words as a comma.

    It matters between different variables, and between inequalities if the other expression says "and".
    """
    with_or = [text for text in pair if re.search(r"\bor\b", text)]
    if len(with_or) != 1:
        return False
    if re.search(r"[<>]|\\[lg](?:eq?|t)\b", with_or[0]):
        return any(re.search(r"\band\b", text) for text in pair if text not in with_or)
    return len(set(re.findall(r"\b([a-zA-Z]) ?=", with_or[0]))) > 1


def _words(latex: str) -> set[str]:
    """Returns the words in an expression, such as names, other than LaTeX commands and "and"."""
    latex = re.sub(r"\\(?:begin|end|mathbb|operatorname)\{\w+\}", "", latex)
    return {word for word in _WORD.findall(latex) if word and word != "and"}


@functools.cache
def _strict_settings() -> dict[str, Any]:
    """Returns the settings for strict parsing with math-verify, and warms the library up on the first call.

    The import and the first parse are slow. They are done here so that neither counts towards an answer's CPU limit.
    """
    from math_verify.parser import LatexExtractionConfig, NormalizationConfig

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    # With units=True, math-verify would read 3h as 3.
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
    """Whether two parsed expressions are both numbers, and differ by more than the relative tolerance.

    This is far quicker than a symbolic comparison, and stricter about small numbers.
    """
    if getattr(given, "is_Relational", False) != getattr(truth, "is_Relational", False):  # compare x = 5 with 5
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
    """Raises `TooCostly` inside the `with` block once it has used `_CPU_SECONDS` of CPU time. Main thread only."""

    def interrupt(*_: object) -> None:
        raise TooCostly

    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS, 0.2)  # repeats, in case a library catches the exception
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
