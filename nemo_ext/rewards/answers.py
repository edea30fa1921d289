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
_STATEMENT = re.compile(r"\banswer(?: is:?| ?[:=])\s*+", re.IGNORECASE)


def final_answer(text: str, truncated: bool = False) -> str | None:
    """The last <answer> tag, else the last \\boxed{}, else everything after the reasoning.

    None if the reasoning never ended, or if the response lists several candidates.
    """
    _, end_of_reasoning, text = text.rpartition("</think>")
    if "<think>" in text:
        return None
    if "</answer>" in text and (tags := _tags(text)):
        if (inside := _last_unless_listed(text, tags)) is None:
            return None
        text, truncated = inside, False
    if "box" not in text or not (boxes := _boxes(text)):
        return text.strip()
    is_cut_in_its_reasoning = truncated and not end_of_reasoning and text[boxes[-1][1] :].strip(" \n.$\\)]")
    return None if is_cut_in_its_reasoning else _last_unless_listed(text, boxes)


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
    """What follows "the answer is", if a plain text says so and names no other number afterwards."""
    _, *statements = _STATEMENT.split(text)
    if len(statements) != 1:
        return text
    sentence, *later = re.split(r"\.\s|\n", statements[0], maxsplit=1)
    is_settled = not later or (re.search(r"\d", sentence) and not re.search(r"\d", later[0]))
    return sentence.strip() if is_settled else text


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
    for opening in openings[-2:]:
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                found.append((opening.start(), brace.end(), text[opening.end() : brace.start()].strip()))
                break
    return found if found and found[-1][0] == openings[-1].start() else []


def _last_unless_listed(text: str, candidates: list[_Candidate]) -> str | None:
    """A later answer may correct an earlier one. Two with no word between them are a list."""
    start, _, last = candidates[-1]
    if len(candidates) > 1:
        _, stop, previous = candidates[-2]
        if previous != last and stop <= start and _BETWEEN_CANDIDATES.fullmatch(text, stop, start):
            return None
    return last
