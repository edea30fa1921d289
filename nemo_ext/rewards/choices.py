"""Answers that are the letter of an option."""

import functools
import re
from dataclasses import dataclass

_MOST_STATEMENTS = 20  # a response that says more often what its answer is has not made up its mind


@dataclass(frozen=True)
class _Patterns:
    bare: re.Pattern  # B, (b), "Option B"
    statement: re.Pattern  # "the answer is B"
    verdict: re.Pattern  # "B is correct"
    leading: re.Pattern  # "B. 12 cm", or B alone on the first line
    hedge: re.Pattern  # right after a letter: "or C"
    label: re.Pattern  # of an item in a list


@functools.cache
def _patterns(letters: str) -> _Patterns:
    capital, small = f"[{re.escape(letters.upper())}]", f"[{re.escape(letters.lower())}]"
    noun = r"(?:(?i:option|choice|letter):? ?)?"
    return _Patterns(
        bare=re.compile(rf"{noun}[(\[{{\"']? ?({capital}|{small}) ?[)\]}}\"'.:]?"),
        statement=re.compile(
            r"\b(?i:(?:answer|option|choice)(?: (?:is|would be|must be|should be):?| ?:)|choose|select|pick|it must be)"
            rf"\s{{0,4}}{noun}[(\[\"']? ?({capital}\b|{small}(?=\)|\.?$))"
        ),
        verdict=re.compile(rf"(?<!or )(?<!and )(?<!, )\b({capital})\)? is (?:the )?(?:correct|right answer|answer)\b"),
        leading=re.compile(rf"{noun}\(?({capital})(?:[.):]\s|\s*+(?<=\n)| ?\n)(?!is (?:wrong|incorrect|not|too))"),
        hedge=re.compile(
            rf"[)\]\"']?(?:[.\s]*+(?:[,;/&|+=-]|(?i:or|and|maybe|possibly|perhaps)\b|\()[\s(]*+)++{noun}{capital}\b"
            rf"|[).\s]*+{capital}(?:[).\s]++{capital})*+[).\s]*+$"
        ),
        label=re.compile(rf"(?:(?<=\s)|(?<=\s\())({capital})[.):]\s++\S"),
    )


def chosen_letter(text: str, letters: str) -> str | None:
    """The one letter that a plain text commits to, if there is one."""
    patterns, text = _patterns(letters), re.sub(" {2,}", " ", text)
    if bare := patterns.bare.fullmatch(text):
        return bare[1].upper()
    said = [*patterns.statement.finditer(text), *patterns.verdict.finditer(text)]
    if not said and (leading := patterns.leading.match(text)):
        said = [leading]
    chosen = {each[1].upper() for each in said}
    if len(chosen) != 1 or len(said) > _MOST_STATEMENTS:
        return None
    if any(patterns.hedge.match(text, each.end(1)) for each in said):
        return None
    listed_afterwards = set(patterns.label.findall(text, max(each.end(1) for each in said)))
    return None if listed_afterwards - chosen else chosen.pop()
