"""The reward of imported recipes that name none: verl picks a rule by each row's `data_source`."""

import re

from nemo_ext.envs.rewards.answers import last_boxed
from nemo_ext.envs.rewards.builtin import math_match
from nemo_ext.envs.rewards.score import Score, details_of

_MATH = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_DAPO = ("math_dapo", "math", "math_dapo_reasoning")
_TAIL = 300  # characters in which verl looks for a stated answer


def by_data_source(data_source: str, response: str, answer: str) -> float:
    """Finds the answer where verl does and scores on its scale, but compares as the built-in `math` does."""
    if data_source == "hiyouga/geometry3k":
        verdict = _verdict(last_boxed(response), answer)
        return _scored(0.9 * verdict + 0.1 * _thinks_and_boxes(response), verdict)
    if data_source == "openai/gsm8k":
        stated = re.findall(r"#### (-?[\d.,]+)", response[-_TAIL:])
        return float(bool(stated) and stated[-1].replace(",", "") == answer)
    if data_source in _MATH:
        return _verdict(last_boxed(response), answer)
    if data_source in _DAPO or str(data_source).startswith("aime"):
        stated = re.findall(r"answer\s*:\s*(.+)", response[-_TAIL:], re.IGNORECASE)
        verdict = _verdict(stated[-1] if stated else None, answer) or _verdict(last_boxed(response[-_TAIL:]), answer)
        return _scored(2 * verdict - 1, verdict)
    raise ValueError(f"there is no rule for the data_source {data_source!r}; name a reward in the recipe's rewards")


def _verdict(given: str | None, answer: str) -> float:
    return 0.0 if given is None else math_match(f"\\boxed{{{given}}}", answer)


def _scored(score: float, verdict: float) -> Score:
    return Score(score, details_of(verdict) | {"acc": float(verdict)})


def _thinks_and_boxes(response: str) -> bool:
    after_the_box_opens = response.partition("</think>")[2].partition("\\boxed{")[2]
    return response.startswith("<think>") and "}" in after_the_box_opens
