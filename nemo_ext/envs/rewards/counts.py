"""Finds the first number in a sentence, in digits or in words, for scoring the answers to counting questions."""

import re
from decimal import Decimal

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), start=2)}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000, "million": 10**6}

_WORD = "|".join(sorted(_VALUES, key=len, reverse=True))
_SCALE = "|".join(_SCALES)
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS.split())})[- ](?:{'|'.join(_SMALL.split()[1:10])})|{_WORD})\b"
_COUNT = re.compile(
    r"(?P<sign>(?<![\w-])-|\b(?:minus|negative) )?(?:"
    r"(?<![0-9])(?![0-9]{1,18}(?:st|nd|rd|th|d)\b)"  # "3rd" and "3D" are not counts
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3}){1,6}(?![0-9])|[0-9]{1,18})(?:\.[0-9]{1,18})?|\.[0-9]{1,18})"
    rf"|\b(?P<words>{_BELOW_100}(?: (?:{_SCALE})\b(?: (?:and )?{_BELOW_100})?){{0,4}})"
    r"|\b(?P<single>single)\b"
    r"|(?P<none>\bnone\b|\b(?:are|is|see|has|have|contains?|shows?) no (?!idea|way|clue|doubt)))"
)
# Matches after a number that is only one of several candidates, or is part of a fraction or a longer expression.
_GOES_ON = re.compile(
    r"(?: [a-z]+(?= or ))?(?:[\s,;./|=?+*)(\[\]-]|(?:or|to|and|maybe|possibly|perhaps)\b)*+"
    rf"(?=[0-9]|(?!one of )(?:{_WORD}|{_SCALE})\b)"
)
_DENIED = re.compile(r"(?:\bnot|n't|\bthan|\bleast|\bmost) $")


def first_count(text: str) -> Decimal | None:
    """Returns the first number in the text, written in digits or in words, or None if there is none.

    Also returns None if the text does not commit to that number, as in "not 3", "more than 3" or "3 or 4".
    """
    text = text.lower()
    if not (found := _COUNT.search(text)):
        return None
    if _DENIED.search(text[max(found.start() - 8, 0) : found.start()]):
        return None
    value, end = _value(found), found.end()
    if text.startswith(" (", end) and (again := _COUNT.match(text, end + 2)) and _value(again) == value:
        end = again.end()  # skip a repetition such as "3 (three)"
    return None if _GOES_ON.match(text, end) else value


def _value(found: re.Match) -> Decimal:
    """Returns the number that a match of `_COUNT`, the pattern for a number in digits or in words, stands for."""
    if found["digits"]:
        value = Decimal(found["digits"].replace(",", ""))
    elif found["words"]:
        value = Decimal(_from_words(found["words"]))
    else:
        value = Decimal(1 if found["single"] else 0)
    return -value if found["sign"] else value


def _from_words(words: str) -> int:
    """Converts a number in English words, such as "two hundred and five", to an integer."""
    total = group = 0
    for word in re.split("[- ]", words):
        if _SCALES.get(word, 0) >= 1000:
            total, group = total + group * _SCALES[word], 0
        elif word in _SCALES:
            group *= _SCALES[word]
        else:
            group += _VALUES.get(word, 0)
    return total + group
