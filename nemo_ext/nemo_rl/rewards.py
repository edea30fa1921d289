"""Rewards that score as NeMo-RL's vision rewards of the same names do, for imported recipes."""

import math

from nemo_ext.envs.rewards.answers import last_boxed
from nemo_ext.envs.rewards.boxes import hull, intersection
from nemo_ext.envs.rewards.expressions import TooCostly, same_for_math_verify
from nemo_ext.envs.rewards.score import Score, gave_up

_LEAST_AREA = 1e-3


def _inside(tag: str, text: str) -> str | None:
    """From the first opening tag to the last closing one."""
    _, opened, rest = text.partition(f"<{tag}>")
    content, closed, _ = rest.rpartition(f"</{tag}>")
    return content if opened and closed else None


def _truth(answer: str) -> str:
    """NeMo-RL's loaders strip the tags from a solution before its rewards see it."""
    return (_inside("answer", answer) or answer).strip()


def format(response: str, think_tag: str = "think", answer_tag: str = "answer") -> float:
    """0.25 for having the thinking tags, and 0.75 for having the answer's."""
    return 0.25 * (_inside(think_tag, response) is not None) + 0.75 * (_inside(answer_tag, response) is not None)


def exact_alnum(response: str, answer: str, answer_tag: str = "answer") -> float:
    """1 if the tagged answer has the true one's letters and digits, in whatever case."""
    given = _inside(answer_tag, response)
    return float(
        given is not None and len({"".join(filter(str.isalnum, text)).lower() for text in (given, _truth(answer))}) == 1
    )


def math_expr(response: str, answer: str, tag: str = "answer") -> float:
    """math-verify's verdict on what stands inside the tags."""
    return _verdict(_inside(tag, response), answer)


def geo3k(response: str, answer: str, format_score: float = 0.1) -> float:
    """Its verdict on the last box, and a share for a box after the reasoning."""
    verdict = _verdict(last_boxed(response), answer)
    _, opened, rest = response.partition("</think>")[2].partition("\\boxed{")
    is_formatted = bool(opened) and "}" in rest
    return Score((1 - format_score) * verdict + format_score * is_formatted, verdict.details | {"acc": float(verdict)})


def bbox_giou(response: str, answer: str, giou_penalty_thres: float = 10.0, answer_tag: str = "answer") -> float:
    """The tags must hold exactly four numbers. A box that is turned inside out is not refused."""
    given, truth = _four_numbers(_inside(answer_tag, response) or ""), _four_numbers(_truth(answer))
    if given is None or truth is None:
        return 0.0
    shared, around = intersection(given, truth), max(hull(given, truth), _LEAST_AREA)
    areas = [(right - left) * (bottom - top) for left, top, right, bottom in (given, truth)]
    union = max(sum(areas) - shared, _LEAST_AREA)
    iou = shared / union
    return iou - (around - union) / around if iou < giou_penalty_thres else iou


def _verdict(given: str | None, answer: str) -> Score:
    try:
        return Score(given is not None and same_for_math_verify(given, _truth(answer)))
    except TooCostly:
        return gave_up()


def _four_numbers(text: str) -> tuple[float, ...] | None:
    try:
        numbers = tuple(float(item) for item in text.replace("[", "").replace("]", "").split(","))
    except ValueError:
        return None
    return numbers if len(numbers) == 4 and all(map(math.isfinite, numbers)) else None
