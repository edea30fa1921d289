"""Reward functions that score as NeMo-RL's math environment and vision rewards do, for recipes imported from it."""

import math

from nemo_ext.envs.rewards.answers import last_boxed
from nemo_ext.envs.rewards.boxes import hull, intersection
from nemo_ext.envs.rewards.expressions import TooCostly, found_by_math_verify, same_for_math_verify
from nemo_ext.envs.rewards.score import Score, gave_up
from nemo_ext.verl.rewards import stated_near_the_end, verdict_on

_LEAST_AREA = 1e-3


def _inside(tag: str, text: str) -> str | None:
    """Returns the text from the first opening `tag` to the last closing one, or None if either is missing."""
    _, opened, rest = text.partition(f"<{tag}>")
    content, closed, _ = rest.rpartition(f"</{tag}>")
    return content if opened and closed else None


def _truth(answer: str) -> str:
    """Returns the true answer without its <answer> tags, which NeMo-RL's loaders strip before its rewards see it."""
    return (_inside("answer", answer) or answer).strip()


def format(response: str, think_tag: str = "think", answer_tag: str = "answer") -> float:
    """Scores a response's format: 0.25 for having the pair of thinking tags, plus 0.75 for the pair of answer tags."""
    return 0.25 * (_inside(think_tag, response) is not None) + 0.75 * (_inside(answer_tag, response) is not None)


def exact_alnum(response: str, answer: str, answer_tag: str = "answer") -> float:
    """Returns 1 if the text in the answer tags has the same letters and digits as the true answer, ignoring case."""
    given = _inside(answer_tag, response)
    return float(
        given is not None and len({"".join(filter(str.isalnum, text)).lower() for text in (given, _truth(answer))}) == 1
    )


def math_expr(response: str, answer: str, tag: str = "answer") -> float:
    """Returns 1 if math-verify finds the text inside the response's tags equal to the true answer, and else 0."""
    return _verdict(_inside(tag, response), answer)


def hf_math_verify(response: str, answer: str) -> float:
    """Returns 1 if math-verify finds the true answer in the response, as in NeMo-RL's math environment, and else 0.

    Of a worked solution in GSM8K's form, only the result after #### is the true answer, as in NeMo-RL's loader.
    """
    try:
        return float(found_by_math_verify(response, answer.rpartition("####")[2].strip()))
    except TooCostly:
        return gave_up()


def dapo_math_verify(response: str, answer: str) -> float:
    """Returns 1 if what follows the last "Answer:" near the response's end matches the true answer, and else 0."""
    return verdict_on(stated_near_the_end(response), answer)


def offset() -> float:
    """Returns 1 for every response, so that this reward's weight shifts the total as NeMo-RL's reward scaling does."""
    return 1.0


def geo3k(response: str, answer: str, format_score: float = 0.1) -> float:
    r"""Scores a Geometry3K response by a weighted sum of its correctness and its format.

    It is correct if math-verify finds its last \boxed{} equal to the true answer. The format, which has the weight
    `format_score`, is right if a \boxed{} follows </think>.
    """
    verdict = _verdict(last_boxed(response), answer)
    _, opened, rest = response.partition("</think>")[2].partition("\\boxed{")
    is_formatted = bool(opened) and "}" in rest
    return Score((1 - format_score) * verdict + format_score * is_formatted, verdict.details | {"acc": float(verdict)})


def bbox_giou(response: str, answer: str, giou_penalty_thres: float = 10.0, answer_tag: str = "answer") -> float:
    """Returns the generalised IoU of the bounding box in the response's answer tags and the true box.

    The score is 0 unless the tags hold exactly four numbers. A box with its corners swapped is not rejected. Once the
    IoU reaches `giou_penalty_thres`, the plain IoU is returned.
    """
    given, truth = _four_numbers(_inside(answer_tag, response) or ""), _four_numbers(_truth(answer))
    if given is None or truth is None:
        return 0.0
    shared, around = intersection(given, truth), max(hull(given, truth), _LEAST_AREA)
    areas = [(right - left) * (bottom - top) for left, top, right, bottom in (given, truth)]
    union = max(sum(areas) - shared, _LEAST_AREA)
    iou = shared / union
    return iou - (around - union) / around if iou < giou_penalty_thres else iou


def _verdict(given: str | None, answer: str) -> Score:
    """Returns 1 if math-verify finds the extracted answer equal to the true one, and 0 if not or if it times out."""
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
