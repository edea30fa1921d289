"""Extracts the final answer from a response, which the built-in rewards then compare with the true answer.

Responses can be long and repetitive, so every function here takes time linear in their length.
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
_LONGEST_GAP = 40  # the most characters between two candidate answers that "or" can join
_MOST_CANDIDATES = 8  # only this many candidate answers, the last ones, are examined
_LONGEST_CONCLUSION = 200  # characters
_FEWEST_WORDS_OF_WORKING = 6

# Words of negation or doubt. A clause with one of them does not commit to the answer that it names.
DOUBT = re.compile(r"n't\b|\b(?:not|never|if|unless|suppose|assume|maybe|perhaps|incorrect|wrong)\b", re.IGNORECASE)


def final_answer(text: str, truncated: bool = False) -> str | None:
    r"""Extracts a response's final answer: its last <answer> tag, else its last \boxed{}, else all after the reasoning.

    Returns None if the reasoning block never ended, or if the response lists several different candidates. A
    `truncated` response that closed no reasoning block may be all reasoning. It has no answer if it went on past its
    last box, or if it shows second thoughts, such as "wait".
    """
    end_of_reasoning = "</think>" in text or "</thinking>" in text
    text = text.rpartition("</think>")[2].rpartition("</thinking>")[2]
    if "<think>" in text or "<thinking>" in text:
        return None
    is_cut = truncated and not end_of_reasoning  # the whole text may then be unfinished reasoning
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
    r"""Returns a dataset row's true answer, without any <answer> tag or \boxed{} that it is wrapped in."""
    found = final_answer(answer) if "<" in answer or "\\" in answer else None
    return answer.strip() if found is None else found


def result_of(answer: str) -> str:
    """Returns what a right response would give as its final answer, judging by a dataset row's true answer.

    That is the true answer itself, unless it reads as a worked solution whose result is not marked. It is then the
    last number, which lets `nemo-ext plan` show that a reward cannot match such a row.
    """
    answer = true_answer(answer)
    numbers = re.findall(r"-?\d+(?:[.,/]\d+)*", answer[-_LONGEST_CONCLUSION:])
    is_worked = len(numbers) > 1 and len(re.findall(r"(?<!\S)[a-zA-Z]{2,}(?!\S)", answer)) >= _FEWEST_WORDS_OF_WORKING
    return numbers[-1] if is_worked and answer[0] not in "[{" else answer


def last_boxed(text: str) -> str | None:
    r"""Returns the content of the last \boxed{} anywhere in the text, or None if there is none or it is not closed."""
    boxes = _boxes(text)
    return boxes[-1][2] if boxes else None


def plain(text: str) -> str:
    """Returns the text without Markdown, LaTeX's font styles, spacing and maths delimiters, or a final full stop."""
    if not _ANY_MARKUP.search(text):
        return text.strip().removesuffix(".").rstrip()
    for _ in range(2):  # twice, since one style may be nested in another
        text = _STYLED.sub(r" \1 ", text)
    text = _SPACING.sub(" ", _DECORATION.sub("", text))
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    text = text.strip().removesuffix(".").removesuffix("。").strip()
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] == "*" else text


def stated_answer(text: str) -> str:
    """Extracts the value from a statement such as "The answer is 12" or "So the area is 12".

    The text must already be free of markup (see `plain`). The whole text is returned if it has no such statement, has
    several, or goes on to name another number.
    """
    _, *statements = _STATEMENT.split(text)
    statements = [statement for statement in statements if statement.strip()]
    if not statements:
        return _conclusion(text)
    if len(statements) > 1:  # drop those without a number, such as "To find the answer: multiply"
        statements = [statement for statement in statements if re.match(r"[^\n\d]*+\d", statement)]
    if len(statements) != 1:
        return text
    sentence, *later = re.split(r"\.\s|\n", statements[0], maxsplit=1)
    is_settled = not later or (re.search(r"\d", sentence) and not re.search(r"\d", later[0]))
    return sentence.strip() if is_settled else text


def _conclusion(text: str) -> str:
    """Extracts the 12 from a sole sentence "There are 12", or from a last sentence "So the area is 12".

    Returns the whole text if it has no such sentence.
    """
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


type _Candidate = tuple[int, int, str]  # a tagged or boxed answer: its start, its end and its content


def _tags(text: str) -> list[_Candidate]:
    """Returns the position and content of each complete <answer> block in the text."""
    found = []
    for opening in re.finditer("<answer>((?:(?!</?answer>).)*+)</answer>", text, re.DOTALL):
        found.append((opening.start(), opening.end(), opening[1].strip()))
    return found


def _boxes(text: str) -> list[_Candidate]:
    r"""Returns the position and content of the last few \boxed{} in the text.

    The list is empty if the last box is never closed, because an earlier box is then not the final answer.
    """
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
    """Returns the content of the last candidate answer, or None if it ends a list of different candidates.

    A later answer may correct an earlier one. But two with no word between them, or joined by "or", are a list.
    """
    start, _, last = candidates[-1]
    for earlier_start, stop, earlier in reversed(candidates[-_MOST_CANDIDATES:-1]):
        if stop > start or not _joins_a_list(text[stop:start]):
            break
        if earlier != last:
            return None
        start = earlier_start
    return last


def _joins_a_list(between: str) -> bool:
    """Whether the text between two candidate answers makes them a list, as a comma or "or" does."""
    return bool(_BETWEEN_CANDIDATES.fullmatch(between) or (len(between) <= _LONGEST_GAP and _OR.search(between)))
