"""Generates the demo's main task: name the colour of the shape in a small picture."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageDraw

QUESTION = "What colour is the shape?"
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 200, 40),
    "blue": (40, 40, 220),
    "yellow": (225, 225, 40),
    "purple": (200, 40, 210),
    "cyan": (40, 210, 220),
}
# The number of rows in each split. "format" has tagged answers that are unrelated to the pictures, so it teaches only
# the format. "blank" is the validation set with plain grey pictures. "solved" has the right answers in <answer> tags.
# "pairs" has preference pairs of a right and a wrong answer.
SPLITS = {"format": 480, "train": 1200, "validation": 240, "blank": 240, "solved": 1200, "pairs": 1200}
SPLITS["pairs-validation"] = 240
_SIDE = 64


def rows(split: str, folder: Path, chance: random.Random) -> Iterator[dict[str, Any]]:
    """Yields the dataset rows of one split of the name-the-colour task, and saves their pictures in `folder`."""
    names = list(COLOURS)
    for index in range(SPLITS[split]):
        colour, image = names[index % len(names)], f"{index}.png"
        picture = PIL.Image.new("RGB", (_SIDE, _SIDE), "grey") if split == "blank" else _draw(colour, chance)
        picture.save(folder / image)
        answer = f"<answer>{names[index // len(names) % len(names)]}</answer>" if split == "format" else colour
        row = {"problem": f"<image>{QUESTION}", "images": [image]}
        if split.startswith("pairs"):
            wrong = chance.choice([name for name in names if name != colour])
            yield row | {"chosen": f"<answer>{colour}</answer>", "rejected": f"<answer>{wrong}</answer>"}
        else:
            yield row | {"answer": f"<answer>{colour}</answer>" if split == "solved" else answer}


def _draw(colour: str, chance: random.Random) -> PIL.Image.Image:
    """Draws a polygon of the given colour on a grey background.

    The shape, size, position, shade and background are all random, so that no two pictures are alike.
    """
    picture = PIL.Image.new("RGB", (_SIDE, _SIDE), (chance.randint(108, 148),) * 3)
    fill = tuple(channel + chance.randint(-25, 25) for channel in COLOURS[colour])
    radius = chance.randint(20, 30)
    centre = (chance.randint(radius, _SIDE - radius), chance.randint(radius, _SIDE - radius))
    sides = chance.choice([4, 5, 6, 40])
    PIL.ImageDraw.Draw(picture).regular_polygon((centre, radius), sides, chance.uniform(0, 90), fill)
    return picture
