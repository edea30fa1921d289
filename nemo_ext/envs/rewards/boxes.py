"""Answers that are boxes, as [left, top, right, bottom]."""

import itertools
import re
from collections.abc import Callable

type Box = tuple[float, ...]
type Overlap = Callable[[Box, Box], float]

_NUMBER = r"-?(?:[0-9]{1,18}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})(?:e-?[0-9]{1,2})?"
_COMMA = r"""[\s"']*+,[\s"']*+"""
_CORNER = rf"{_NUMBER}{_COMMA}{_NUMBER}"
# Two corners, each in its own brackets; or numbers with no bracket between them.
_NUMBERS = re.compile(
    rf"[(\[]\s*+{_CORNER}\s*+[)\]]{_COMMA}[(\[]\s*+{_CORNER}\s*+[)\]]|(?<![\w.]){_NUMBER}(?:{_COMMA}{_NUMBER})*+"
)


def find_boxes(text: str) -> list[Box]:
    """Each different box, from the runs of numbers that divide into fours."""
    boxes: list[Box] = []
    for run in _NUMBERS.findall(text):
        numbers = [float(number) for number in re.findall(_NUMBER, run)]
        if len(numbers) % 4 == 0:
            boxes += itertools.batched(numbers, 4)
    return list(dict.fromkeys(boxes))


def area(box: Box) -> float:
    """0 for a box that is turned inside out."""
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def intersection(one: Box, other: Box) -> float:
    """The area that both cover."""
    return area((*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])))


def hull(one: Box, other: Box) -> float:
    """The area of the smallest box round both."""
    return area((*map(min, one[:2], other[:2]), *map(max, one[2:], other[2:])))


def iou(given: Box, truth: Box) -> float:
    """Intersection over union."""
    shared = intersection(given, truth)
    return shared / (area(given) + area(truth) - shared)


def giou(given: Box, truth: Box) -> float:
    """Less the share of the hull that neither covers. A box without an area is as bad as none."""
    if not area(given):
        return -1.0
    union = area(given) + area(truth) - intersection(given, truth)
    return iou(given, truth) - (hull(given, truth) - union) / hull(given, truth)


def matched(given: list[Box], truth: list[Box], overlap: Overlap, unmatched: float) -> float:
    """Pairs the boxes one to one, best pair first. Each that is left over, on either side, counts as `unmatched`."""
    pairs = sorted(((overlap(one, other), one, other) for one in given for other in truth), reverse=True)
    free_given, free_truth, scores = set(given), set(truth), []
    for score, one, other in pairs:
        if one in free_given and other in free_truth:
            free_given.remove(one)
            free_truth.remove(other)
            scores.append(score)
    scores += [unmatched] * (len(free_given) + len(free_truth))
    return sum(scores) / len(scores)
