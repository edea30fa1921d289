"""The rewards that a recipe can name without an import path."""

import re
from collections.abc import Callable

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


def final_answer(text: str) -> str:
    """The last <answer> tag, else the last \\boxed{}, else everything after the reasoning."""
    text = text.rpartition("</think>")[2]
    if tagged := _TAGGED.findall(text):
        text = tagged[-1]
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:index].strip()
    return text.strip()


def exact_match(response: str, answer: str, ignore_case: bool = True) -> float:
    def canonical(text: str) -> str:
        words = " ".join(final_answer(text).split())
        return words.casefold() if ignore_case else words

    return float(canonical(response) == canonical(answer))


def answer_format(response: str, think: bool = False, pattern: str | None = None) -> float:
    """1 if the response ends in its only <answer> tag, after one <think> block if that is asked for."""
    if pattern is not None:
        return float(re.fullmatch(pattern, response.strip(), re.DOTALL) is not None)
    tags = ["<think>", "</think>"] * think + ["<answer>", "</answer>"]
    shape = r"<think>.*</think>\s*<answer>.*</answer>" if think else r".*<answer>.*</answer>"
    return float(all(response.count(tag) == 1 for tag in tags) and answer_format(response, pattern=shape))


BUILT_IN: dict[str, Callable[..., float]] = {"exact_match": exact_match, "format": answer_format}
