"""Generates a task for a pretrained vision-language model: count the circles in a picture."""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageDraw

QUESTION = "How many circles are there?\nGive a very brief answer."
SPLITS = {"counting-train": 135, "counting-validation": 207}
COUNTS = range(1, 10)
_SIDE, _LARGEST = 512, 40  # the picture's side and a circle's largest radius, in pixels
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def rows(split: str, folder: Path, chance: random.Random) -> Iterator[dict[str, Any]]:
    """Yields the dataset rows of one split of the circle-counting task, and saves their pictures in `folder`.

    The rows cycle through the counts, so that all are equally common.
    """
    for index in range(SPLITS[split]):
        count = COUNTS[index % len(COUNTS)]
        draw(count, chance).save(folder / f"{index}.png")
        yield {"problem": f"<image>{QUESTION}", "images": [f"{index}.png"], "answer": count}


def draw(count: int, chance: random.Random) -> PIL.Image.Image:
    """Draws `count` circles that do not overlap on a white background.

    Their sizes are random, so that the coloured area does not reveal the count.
    """
    centres: list[tuple[int, int]] = []
    while len(centres) < count:
        centre = chance.randint(_LARGEST, _SIDE - _LARGEST), chance.randint(_LARGEST, _SIDE - _LARGEST)
        if all(math.dist(centre, other) > 2.2 * _LARGEST for other in centres):
            centres.append(centre)
    picture = PIL.Image.new("RGB", (_SIDE, _SIDE), "white")
    for centre in centres:
        PIL.ImageDraw.Draw(picture).circle(centre, chance.randint(_LARGEST // 2, _LARGEST), chance.choice(_COLOURS))
    return picture
