"""The first stage of every built-in reward: finding the final answer in a response.

Responses can be long and repetitive, so everything here takes time in proportion to their length.
"""

import re

_BOXED = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"[{}]")
_BETWEEN_CANDIDATES = re.compile(r"(?:\\q?quad|\\text|\W|_|and|or|maybe|perhaps)*+", re.IGNORECASE)
_STYLED = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mathit|mathsf|boldsymbol|mbox) ?\{([^{}]*)\}")
_DECORATION = re.compile(r"\*\*(?![\d(])|(?<![\w)])\*\*|`|\\[()\[\]]|\\(?:left|right|displaystyle)(?![a-z])|\\!")
_SPACING = re.compile(r"(?<!\\)\\[,;: ]|~|\\q?quad(?![a-z])")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\\%": "%", "\\$": "", "$": "", "{,}": ","}
_ANY_MARKUP = re.compile("[\\\\*`~${\N{MINUS SIGN}\N{EN DASH}。]")
_STATEMENT = re.compile(
    r"(?:\banswer(?: is:?| ?[:=])|\bfinal answer *+\n|^#### (?=[-\d])|答案 ?[:\N{FULLWIDTH COLON}是为])\s*+",
    re.IGNORECASE | re.MULTILINE,
)
_CONCLUDING = re.compile(r"(?:so|therefore|thus|hence)\b[, ]*+", re.IGNORECASE)
_SUBJECT_AND_VERB = re.compile(r"(?:[^\W\d]++ ){1,12}?(?:is|are|equals) ", re.IGNORECASE)
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|but|however|actually|hmm|maybe|let me|let's|recheck)\b", re.IGNORECASE)
_OR = re.compile(r"\bor\b", re.IGNORECASE)
_LONGEST_GAP = 40  # characters between two candidates that "or" joins
_MOST_CANDIDATES = 8  # that are looked at, from the last
_LONGEST_CONCLUSION = 200  # characters

# Words after which a clause does not commit to what it names.
DOUBT = re.compile(r"n't\b|\b(?:not|never|if|unless|suppose|assume|maybe|perhaps|incorrect|wrong)\b", re.IGNORECASE)


def final_answer(text: str, truncated: bool = False) -> str | None:
    """The last <answer> tag, else the last \\boxed{}, else everything after the reasoning.

    None if the reasoning never ended, or if the response lists several candidates.
    """
    end_of_reasoning = "</think>" in text or "</thinking>" in text
    text = text.rpartition("</think>")[2].rpartition("</thinking>")[2]
    if "<think>" in text or "<thinking>" in text:
        return None
    is_cut = truncated and not end_of_reasoning  # so all of it may be reasoning
    if "</answer>" in text and (tags := _tags(text)):
        inside = _last_unless_listed(text, tags)
        if inside is None or (is_cut and _SECOND_THOUGHTS.search(text, tags[-1][1])):
            return None
        text, is_cut = inside, False
    if "box" not in text or not (boxes := _boxes(text)):
        return None if is_cut and _SECOND_THOUGHTS.search(text) else text.strip()
    goes_on = text[boxes[-1][1] :].strip(" \n.$\\)]")
    return None if is_cut and goes_on else _last_unless_listed(text, boxes)


def true_answer(answer: str) -> str:
    """A row's answer, which may be wrapped as a response is."""
    found = final_answer(answer) if "<" in answer or "\\" in answer else None
    return answer.strip() if found is None else found


def last_boxed(text: str) -> str | None:
    """The content of the last \\boxed{}, wherever it stands."""
    boxes = _boxes(text)
    return boxes[-1][2] if boxes else None


def plain(text: str) -> str:
    """Without Markdown, LaTeX's styles and delimiters, or a closing full stop."""
    if not _ANY_MARKUP.search(text):
        return text.strip().removesuffix(".").rstrip()
    for _ in range(2):  # one style inside another
        text = _STYLED.sub(r" \1 ", text)
    text = _SPACING.sub(" ", _DECORATION.sub("", text))
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    text = text.strip().removesuffix(".").removesuffix("。").strip()
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] == "*" else text


def stated(text: str) -> str:
    """What a plain text says that the answer is, if it names no other number afterwards. Else the whole text."""
    _, *statements = _STATEMENT.split(text)
    statements = [statement for statement in statements if statement.strip()]
    if not statements:
        return _conclusion(text)
    if len(statements) > 1:  # "To find the answer: multiply" states none
        statements = [statement for statement in statements if re.match(r"[^\n\d]*+\d", statement)]
    if len(statements) != 1:
        return text
    sentence, *later = re.split(r"\.\s|\n", statements[0], maxsplit=1)
    is_settled = not later or (re.search(r"\d", sentence) and not re.search(r"\d", later[0]))
    return sentence.strip() if is_settled else text


def _conclusion(text: str) -> str:
    """The 12 of "There are 12" as the only sentence, or of "So the area is 12" as the last."""
    if " " not in text:
        return text
    sentence = re.split(r"\.\s++|\n", text[-_LONGEST_CONCLUSION:])[-1]
    if opening := _CONCLUDING.match(sentence):
        sentence = sentence[opening.end() :]
    elif sentence != text:
        return text
    if (lead := _SUBJECT_AND_VERB.match(sentence)) and not DOUBT.search(lead[0]):
        sentence = sentence[lead.end() :]
    return sentence.strip() if re.search(r"\d", sentence) else text


type _Candidate = tuple[int, int, str]  # its start, its stop and its content


def _tags(text: str) -> list[_Candidate]:
    found = []
    for opening in re.finditer("<answer>((?:(?!</?answer>).)*+)</answer>", text, re.DOTALL):
        found.append((opening.start(), opening.end(), opening[1].strip()))
    return found


def _boxes(text: str) -> list[_Candidate]:
    """Nothing if the last is never closed: an earlier one was not the final answer."""
    openings = list(_BOXED.finditer(text))
    found = []
    for opening in openings[-_MOST_CANDIDATES:]:
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                found.append((opening.start(), brace.end(), text[opening.end() : brace.start()].strip()))
                break
    return found if found and found[-1][0] == openings[-1].start() else []


def _last_unless_listed(text: str, candidates: list[_Candidate]) -> str | None:
    """A later answer may correct an earlier one. Two with no word between them, or with "or", are a list."""
    start, _, last = candidates[-1]
    for earlier_start, stop, earlier in reversed(candidates[-_MOST_CANDIDATES:-1]):
        if stop > start or not _joins_a_list(text[stop:start]):
            break
        if earlier != last:
            return None
        start = earlier_start
    return last


def _joins_a_list(between: str) -> bool:
    return bool(_BETWEEN_CANDIDATES.fullmatch(between) or (len(between) <= _LONGEST_GAP and _OR.search(between)))
