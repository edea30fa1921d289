"""The rewards that a recipe can name without an import path."""

import re
from collections.abc import Callable

from nemo_ext.rewards.answers import final_answer
from nemo_ext.rewards.boxes import box_giou, box_iou

_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_NUMBER_WORDS = {word: value for value, word in enumerate(_WORDS.split())} | {"no": 0, "none": 0, "single": 1}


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


def same_mathematics(one: str, other: str) -> bool:
    import math_verify  # slow to import, and most recipes do not need it

    return bool(math_verify.verify(*(math_verify.parse(f"\\boxed{{{text.strip('$ ')}}}") for text in (one, other))))


def math_match(response: str, answer: str) -> float:
    return exact_match(response, answer, ignore_case=False) or float(
        same_mathematics(final_answer(answer), final_answer(response))
    )


def multiple_choice(response: str, answer: str, letters: str = "ABCDEFGH") -> float:
    """Accepts B, (b), "B. 12 cm" and "The answer is B", but not two letters at once."""

    def choice(text: str) -> str | None:
        text = re.sub(r"\\(?:text|textbf|mathrm)\{(.*?)\}", r"\1", final_answer(text)).replace("*", "").strip("$ ")
        if bare := re.fullmatch(rf"\(?([{letters}])[.):]?", text, re.IGNORECASE):
            return bare[1].upper()
        stated = rf"^\(?([{letters}])[.):]\s|(?i:answer|option|choice)(?: is)?:?\s*\**\(?([{letters}])\b"
        found = {letter for pair in re.findall(stated, text) for letter in pair if letter}
        hedges = re.search(rf"\b[{letters}]\b[.)]?\s*(?:,|/|or|and)\s*\(?[{letters}]\b", text)
        return found.pop() if len(found) == 1 and not hedges else None

    if (truth := choice(answer)) is None:
        raise ValueError(f"the answer {answer:.60} is not one of the letters {letters}")
    return float(choice(response) == truth)


def relaxed_match(response: str, answer: str, tolerance: float = 0.05) -> float:
    """ChartQA's rule: numbers within 5%, and anything else exactly. 72% matches both 72 and 0.72."""

    def readings(text: str) -> list[float]:
        found = re.fullmatch(r"\$?([-+]?(?:\d{1,3}(?:,\d{3})+|\d+|(?=\.))(?:\.\d+)?)\s*(%?)\.?", final_answer(text))
        if not found or not re.search(r"\d", found[1]):
            return []
        value = float(found[1].replace(",", ""))
        return [value, value / 100] if found[2] else [value]

    close = (
        abs(given - truth) <= tolerance * abs(truth) + 1e-12
        for given in readings(response)
        for truth in readings(answer)
    )
    return float(any(close)) or exact_match(response, answer)


def first_number(response: str, answer: str) -> float:
    """Lenient about the form: the first whole number anywhere in the response, in digits or as a word."""

    def number(text: str) -> int | None:
        found = re.search(rf"\d{{1,18}}|\b(?:{'|'.join(_NUMBER_WORDS)})\b", final_answer(text).lower())
        return (int(found[0]) if found[0].isdecimal() else _NUMBER_WORDS[found[0]]) if found else None

    if (truth := number(answer)) is None:
        raise ValueError(f"the answer {answer:.60} is not a number")
    return float(number(response) == truth)


def overlong(tokens: int, max_new_tokens: int, buffer: int | None = None) -> float:
    """DAPO's penalty: 0 until the last `buffer` tokens of the limit (by default its last fifth), then down to -1."""
    buffer = buffer or max(max_new_tokens // 5, 1)
    return min((max_new_tokens - buffer - tokens) / buffer, 0.0)


def from_environment(environment_reward: float) -> float:
    return environment_reward


BUILT_IN: dict[str, Callable[..., float]] = {
    "exact_match": exact_match,
    "format": answer_format,
    "math": math_match,
    "multiple_choice": multiple_choice,
    "relaxed_match": relaxed_match,
    "first_number": first_number,
    "box_iou": box_iou,
    "box_giou": box_giou,
    "overlong": overlong,
    "environment": from_environment,
}
