"""Finds the option letter that a response to a multiple-choice question has chosen."""

import functools
import re
from dataclasses import dataclass

from nemo_ext.envs.rewards.answers import DOUBT

_CLAUSE_END = re.compile(r"[,.;:!?\n]|\b(?:so|therefore|thus|hence|but)\b", re.IGNORECASE)
_LONGEST_CLAUSE = 80  # characters
_MOST_STATEMENTS = 20  # a response that states its answer more often than this counts as undecided


@dataclass(frozen=True)
class _Patterns:
    """The regular expressions that recognise how a response chooses an option letter, or hedges its choice."""

    bare: re.Pattern  # B, (b), "Option B"
    statement: re.Pattern  # "the answer is B"
    verdict: re.Pattern  # "B is correct"
    leading: re.Pattern  # "B. 12 cm", or B alone on the first line
    closing: re.Pattern  # "B. 12 cm", or B alone, on the last line
    hedge: re.Pattern  # right after a letter: "or C"
    retraction: re.Pattern  # after a letter: "but it could be C", or "No, wait,"
    label: re.Pattern  # the "C." that starts an item in a list of options


@functools.cache
def _patterns(letters: str) -> _Patterns:
    """Compiles the regular expressions for a question whose options are labelled with `letters`."""
    capital = rf"(?:(?!I(?: [a-z]|'))[{re.escape(letters.upper())}])"  # not the I of "I think"
    small = f"[{re.escape(letters.lower())}]"
    noun = r"(?:(?i:option|choice|letter):? ?)?"
    introductions = (
        r"\b(?:answer(?: to (?:the|this) question)?|option|choice|(?:right|correct) one)"
        r"(?: (?:is|would be|must be|should be)\b|\"? ?:)",
        r"\b(?:choose|select|pick|it (?:is|must be)|corresponds to|matches(?= option| choice))\b",
        r"\bfinal answer *+\n",
        r"答案 ?[:\N{FULLWIDTH COLON}是为]",
    )
    praise = r"is (?:the )?(?:correct|right answer|answer|best)|fits best"
    return _Patterns(
        bare=re.compile(rf"{noun}[(\[{{\"']? ?({capital}|{small}) ?[)\]}}\"'.:]?"),
        statement=re.compile(rf"(?i:{'|'.join(introductions)})\W{{0,12}}?{noun}\(?({capital}\b|{small}(?=\)|\.?$))"),
        verdict=re.compile(rf"(?<!or )(?<!and )(?<!/)(?<![A-Z)], )(?<!\b[A-Z] )\b({capital})\)? (?:{praise})\b"),
        leading=re.compile(rf"{noun}\(?({capital})(?:[.):]\s|\s*+(?<=\n)| ?\n)(?!is (?:wrong|incorrect|not|too))"),
        closing=re.compile(rf"[.:]\s*\n ?{noun}\(?({capital})(?:[.)] (?!.*\b(?:is|are)\b).++|\)?)\Z"),
        hedge=re.compile(
            rf"[)\]\"']?(?:[.\s]*+(?:[,;/&|+=-]|(?i:or|else|and|also|maybe|possibly|perhaps)\b|\()[\s(]*+)++{noun}"
            rf"(?:{capital}\b|{small}(?:[,/.)]|$))"
            rf"|[).\s]*+{capital}(?:[).\s]++{capital})*+[).\s]*+$"
        ),
        retraction=re.compile(
            rf"[^.\n]{{0,80}}?\b(?:could|might|may)(?: \w+)? be {noun}\(?{capital}\b"
            r"|\W*+(?:(?i:(?:no\W+)?wait,)|(?:(?i:this|that) is )?(?:wrong|incorrect)\b)"
        ),
        label=re.compile(rf"(?:(?<=\s)|(?<=\s\())({capital})[.):]\s++\S"),
    )


def chosen_letter(text: str, letters: str) -> str | None:
    """Returns the option letter that a multiple-choice answer chooses, in upper case.

    Returns None if the text chooses no letter or several, or if it hedges or retracts its choice. The text must already
    be free of markup.
    """
    patterns, text = _patterns(letters), re.sub(" {2,}", " ", text)
    if bare := patterns.bare.fullmatch(text):
        return bare[1].upper()
    said = [*patterns.statement.finditer(text), *patterns.verdict.finditer(text)]
    if len(said) > _MOST_STATEMENTS:
        return None
    said = [each for each in said if not _is_doubted(text, each.start())] or _alone_on_a_line(text, patterns)
    chosen = {each[1].upper() for each in said}
    if len(chosen) != 1:
        return None
    if any(patterns.hedge.match(text, each.end(1)) or patterns.retraction.match(text, each.end(1)) for each in said):
        return None
    listed_afterwards = set(patterns.label.findall(text, max(each.end(1) for each in said)))
    return None if listed_afterwards - chosen else chosen.pop()


def _is_doubted(text: str, start: int) -> bool:
    """Whether the clause that leads up to position `start` contains a word of doubt, such as "if" or "not"."""
    clause = _CLAUSE_END.split(text[max(start - _LONGEST_CLAUSE, 0) : start])[-1]
    return DOUBT.search(clause) is not None


def _alone_on_a_line(text: str, patterns: _Patterns) -> list[re.Match]:
    """Finds an option letter that opens the text, or one on the last line of a text that lists no other option."""
    if leading := patterns.leading.match(text):
        return [leading]
    closing = patterns.closing.search(text, max(len(text) - 2 * _LONGEST_CLAUSE, 0))
    return [closing] if closing and not patterns.label.search(text, 0, closing.start(1)) else []
