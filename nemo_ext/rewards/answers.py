"""Finding the answer in a response."""

import re

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


def last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:index].strip()
    return None


def final_answer(text: str) -> str:
    """The last <answer> tag, else the last \\boxed{}, else everything after the reasoning."""
    text = text.rpartition("</think>")[2]
    if tagged := _TAGGED.findall(text):
        text = tagged[-1]
    boxed = last_boxed(text)
    return text.strip() if boxed is None else boxed
