"""verl's default reward, which picks a scoring rule by each row's `data_source`.

A recipe that was imported from verl uses it if the original config names no reward function.
"""

import re

from nemo_ext.envs.rewards.answers import last_boxed
from nemo_ext.envs.rewards.builtin import math_match
from nemo_ext.envs.rewards.score import Score, details_of

_MATH = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_DAPO = ("math_dapo", "math", "math_dapo_reasoning")
_TAIL = 300  # verl looks for a stated answer in this many characters at the end of a response
_BOX_TAIL = 100  # and for DAPO-Math's boxed one in this many


def by_data_source(data_source: str, response: str, answer: str) -> float:
    """Scores a response by the rule that verl has for the row's dataset. Raises ValueError if there is no rule.

    Each rule looks for the answer where verl does, and scores on verl's scale. Answers are compared as the built-in
    `math` reward compares them, except for GSM8K, whose numbers are compared as text.
    """
    if data_source == "hiyouga/geometry3k":
        verdict = verdict_on(last_boxed(response), answer)
        return _with_accuracy(0.9 * verdict + 0.1 * _has_reasoning_and_box(response), verdict)
    if data_source == "openai/gsm8k":
        stated = re.findall(r"#### (-?[\d.,]+)", response[-_TAIL:])
        return float(bool(stated) and stated[-1].replace(",", "") == answer)
    if data_source in _MATH:
        return verdict_on(last_boxed(response), answer)
    if data_source in _DAPO or str(data_source).startswith("aime"):
        # A box counts only if no answer is stated, so that a response never has two guesses.
        given = stated_near_the_end(response)
        verdict = verdict_on(last_boxed(response[-_BOX_TAIL:]) if given is None else given, answer)
        return _with_accuracy(2 * verdict - 1, verdict)
    raise ValueError(f"there is no rule for the data_source {data_source!r}; name a reward in the recipe's rewards")


def stated_near_the_end(response: str) -> str | None:
    """Returns the rest of the line after the last "Answer:" near the response's end, or None if there is none."""
    stated = re.findall(r"answer\s*:\s*(.+)", response[-_TAIL:], re.IGNORECASE)
    return stated[-1] if stated else None


def verdict_on(given: str | None, answer: str) -> float:
    """Returns 1 if the extracted answer matches the true one by the built-in `math` reward, and else 0."""
    return 0.0 if given is None else math_match(f"\\boxed{{{given}}}", answer)


def _with_accuracy(score: float, verdict: float) -> Score:
    """Returns `score` with the details of `verdict` attached, and with `verdict` itself reported as the accuracy."""
    return Score(score, details_of(verdict) | {"acc": float(verdict)})


def _has_reasoning_and_box(response: str) -> bool:
    r"""Whether the response starts with a <think> block and has a \boxed{} after it."""
    after_the_box_opens = response.partition("</think>")[2].partition("\\boxed{")[2]
    return response.startswith("<think>") and "}" in after_the_box_opens
