"""The demo's task: name the colour of a shape."""

import json
import random
from pathlib import Path

import PIL.Image
import PIL.ImageDraw

from nemo_ext.atomic import committed

QUESTION = "What colour is the shape?"
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 200, 40),
    "blue": (40, 40, 220),
    "yellow": (225, 225, 40),
    "purple": (200, 40, 210),
    "cyan": (40, 210, 220),
}
# "format" pairs pictures with answers drawn at random. "blank" is the validation set without its pictures.
SPLITS = {"format": 480, "train": 1200, "validation": 240, "blank": 240}
_SIDE = 64


def write_split(folder: Path, split: str, seed: int) -> Path:
    path = folder / f"{split}-{seed}" / f"{split}.jsonl"
    if not path.exists():
        with committed(path.parent) as partial:
            _write_rows(partial, split, seed)
    return path


def _write_rows(folder: Path, split: str, seed: int) -> None:
    chance, names, rows = random.Random(f"{split} {seed}"), list(COLOURS), []
    for index in range(SPLITS[split]):
        colour, image = names[index % len(names)], f"{index}.png"
        picture = PIL.Image.new("RGB", (_SIDE, _SIDE), "grey") if split == "blank" else _draw(colour, chance)
        picture.save(folder / image)
        answer = f"<answer>{names[index // len(names) % len(names)]}</answer>" if split == "format" else colour
        rows.append(json.dumps({"problem": f"<image>{QUESTION}", "images": [image], "answer": answer}) + "\n")
    (folder / f"{split}.jsonl").write_text("".join(rows), encoding="utf-8")


def _draw(colour: str, chance: random.Random) -> PIL.Image.Image:
    """Shape, size, place, shade and background all vary, so no two pictures are alike."""
    picture = PIL.Image.new("RGB", (_SIDE, _SIDE), (chance.randint(108, 148),) * 3)
    fill = tuple(channel + chance.randint(-25, 25) for channel in COLOURS[colour])
    radius = chance.randint(20, 30)
    centre = (chance.randint(radius, _SIDE - radius), chance.randint(radius, _SIDE - radius))
    sides = chance.choice([4, 5, 6, 40])
    PIL.ImageDraw.Draw(picture).regular_polygon((centre, radius), sides, chance.uniform(0, 90), fill)
    return picture
