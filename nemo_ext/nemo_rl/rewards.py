"""Rewards that score as NeMo-RL's vision rewards of the same names do, for imported recipes."""

import re

from nemo_ext.rewards.answers import last_boxed
from nemo_ext.rewards.boxes import find_box, overlaps
from nemo_ext.rewards.builtin import same_mathematics


def _inside(tag: str, text: str) -> str | None:
    """From the first opening tag to the last closing one."""
    _, opened, rest = text.partition(f"<{tag}>")
    content, closed, _ = rest.rpartition(f"</{tag}>")
    return content if opened and closed else None


def _truth(answer: str) -> str:
    """NeMo-RL's loaders strip the tags from a solution before its rewards see it."""
    return (_inside("answer", answer) or answer).strip()


def format(response: str, think_tag: str = "think", answer_tag: str = "answer") -> float:
    return 0.25 * (_inside(think_tag, response) is not None) + 0.75 * (_inside(answer_tag, response) is not None)


def exact_alnum(response: str, answer: str, answer_tag: str = "answer") -> float:
    given = _inside(answer_tag, response)
    return float(
        given is not None and len({"".join(filter(str.isalnum, text)).lower() for text in (given, _truth(answer))}) == 1
    )


def math_expr(response: str, answer: str, tag: str = "answer") -> float:
    given = _inside(tag, response)
    return float(given is not None and same_mathematics(_truth(answer), given))


def geo3k(response: str, answer: str, format_score: float = 0.1) -> float:
    given = last_boxed(response)
    is_right = given is not None and same_mathematics(_truth(answer), given)
    is_formatted = re.search(r"\\boxed\{.*\}", response.partition("</think>")[2], re.DOTALL) is not None
    return (1 - format_score) * is_right + format_score * is_formatted


def bbox_giou(response: str, answer: str, giou_penalty_thres: float = 10.0, answer_tag: str = "answer") -> float:
    given, truth = find_box(_inside(answer_tag, response) or "", 1), find_box(answer, 1)
    if given is None or truth is None:
        return 0.0
    plain, generalised = overlaps(given, truth)
    return generalised if plain < giou_penalty_thres else plain
