"""Rewards for a box [left, top, right, bottom]. Each box is in a stated frame: the value of the image's far edge."""

import re

from nemo_ext.rewards.answers import final_answer

type Box = list[float]
_NUMBER = r"\s*(-?\d+(?:\.\d+)?(?:e-?\d+)?)\s*"
_BOX = re.compile(rf"(?<![\w.])[\[(]?{_NUMBER},{_NUMBER}\)?,\s*\(?{_NUMBER},{_NUMBER}")


def find_box(text: str, frame: float) -> Box | None:
    """As fractions of the image. None if there is none, or it has no area."""
    found = _BOX.findall(final_answer(text))
    box = [float(value) / frame for value in found[-1]] if found else None
    return box if box and box[0] < box[2] and box[1] < box[3] else None


def overlaps(one: Box, other: Box) -> tuple[float, float]:
    """Intersection over union, and its generalised form."""

    def area(box: Box) -> float:
        return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)

    shared = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    hull = area([*map(min, one[:2], other[:2]), *map(max, one[2:], other[2:])])
    union = area(one) + area(other) - shared
    return shared / union, shared / union - (hull - union) / hull


def _compare(response: str, answer: str, frame: float, answer_frame: float) -> tuple[float, float]:
    truth = find_box(answer, answer_frame)
    if truth is None or max(truth) > 1.05:
        raise ValueError(
            f"the answer {answer:.60} is not a box from 0 to {answer_frame:g}; see the option answer_frame"
        )
    box = find_box(response, frame)
    return overlaps(box, truth) if box else (0.0, -1.0)


def box_iou(response: str, answer: str, frame: float = 1000, answer_frame: float = 1000) -> float:
    return _compare(response, answer, frame, answer_frame)[0]


def box_giou(response: str, answer: str, frame: float = 1000, answer_frame: float = 1000) -> float:
    """From -1 to 1. A response without a box gets -1, or giving none would beat a distant guess."""
    return _compare(response, answer, frame, answer_frame)[1]
