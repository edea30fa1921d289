"""Parses bounding boxes, written as [left, top, right, bottom], and measures how well they overlap the true ones."""

import itertools
import re
from collections.abc import Callable

type Box = tuple[float, ...]
type Overlap = Callable[[Box, Box], float]

_NUMBER = r"-?(?:[0-9]{1,18}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})(?:e-?[0-9]{1,2})?"
_COMMA = r"""[\s"']*+,[\s"']*+"""
_CORNER = rf"{_NUMBER}{_COMMA}{_NUMBER}"
# Matches two corners that each have their own brackets, or a list of numbers with no bracket between them.
_NUMBERS = re.compile(
    rf"[(\[]\s*+{_CORNER}\s*+[)\]]{_COMMA}[(\[]\s*+{_CORNER}\s*+[)\]]|(?<![\w.]){_NUMBER}(?:{_COMMA}{_NUMBER})*+"
)


def find_boxes(text: str) -> list[Box]:
    """Returns the distinct bounding boxes in the text, from the lists of numbers that divide evenly into fours."""
    boxes: list[Box] = []
    for run in _NUMBERS.findall(text):
        numbers = [float(number) for number in re.findall(_NUMBER, run)]
        if len(numbers) % 4 == 0:
            boxes += itertools.batched(numbers, 4)
    return list(dict.fromkeys(boxes))


def area(box: Box) -> float:
    """Returns a bounding box's area, or 0 if its corners are in the wrong order."""
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def intersection(one: Box, other: Box) -> float:
    """Returns the area that two bounding boxes have in common."""
    return area((*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])))


def hull(one: Box, other: Box) -> float:
    """Returns the area of the smallest box that encloses both bounding boxes."""
    return area((*map(min, one[:2], other[:2]), *map(max, one[2:], other[2:])))


def iou(given: Box, truth: Box) -> float:
    """Returns the intersection over union (IoU) of two bounding boxes."""
    shared = intersection(given, truth)
    return shared / (area(given) + area(truth) - shared)


def giou(given: Box, truth: Box) -> float:
    """Returns the generalised IoU: the IoU minus the fraction of the enclosing box that neither box covers.

    A predicted box with no area scores -1, as a missing box does.
    """
    if not area(given):
        return -1.0
    union = area(given) + area(truth) - intersection(given, truth)
    return iou(given, truth) - (hull(given, truth) - union) / hull(given, truth)


def mean_matched_overlap(given: list[Box], truth: list[Box], overlap: Overlap, unmatched: float) -> float:
    """Returns the mean overlap of predicted and true boxes, paired one to one greedily with the best pair first.

    Each box that is left without a partner, on either side, enters the mean with the value `unmatched`.
    """
    pairs = sorted(((overlap(one, other), one, other) for one in given for other in truth), reverse=True)
    free_given, free_truth, scores = set(given), set(truth), []
    for score, one, other in pairs:
        if one in free_given and other in free_truth:
            free_given.remove(one)
            free_truth.remove(other)
            scores.append(score)
    scores += [unmatched] * (len(free_given) + len(free_truth))
    return sum(scores) / len(scores)
