"""A task for a pretrained model: count the circles."""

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
_SIDE, _LARGEST = 512, 40
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def rows(split: str, folder: Path, chance: random.Random) -> Iterator[dict[str, Any]]:
    """Yields each count in turn, saving its picture in `folder`."""
    for index in range(SPLITS[split]):
        count = COUNTS[index % len(COUNTS)]
        draw(count, chance).save(folder / f"{index}.png")
        yield {"problem": f"<image>{QUESTION}", "images": [f"{index}.png"], "answer": count}


def draw(count: int, chance: random.Random) -> PIL.Image.Image:
    """Sizes vary, so the coloured area does not give the count away."""
    centres: list[tuple[int, int]] = []
    while len(centres) < count:
        centre = chance.randint(_LARGEST, _SIDE - _LARGEST), chance.randint(_LARGEST, _SIDE - _LARGEST)
        if all(math.dist(centre, other) > 2.2 * _LARGEST for other in centres):
            centres.append(centre)
    picture = PIL.Image.new("RGB", (_SIDE, _SIDE), "white")
    for centre in centres:
        PIL.ImageDraw.Draw(picture).circle(centre, chance.randint(_LARGEST // 2, _LARGEST), chance.choice(_COLOURS))
    return picture
