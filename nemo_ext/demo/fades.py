"""Generates a video task: say whether a shape grows brighter or darker.

A darkening clip is a brightening one in reverse, so only the order of the frames reveals the answer.
"""

import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw

QUESTION, ANSWERS = "How does the shape change?", ("brighter", "darker")
# The number of rows in each split. "fades-format" has tagged answers that are unrelated to the clips, so it teaches
# only the format. "fades-shuffled" has the frames of each clip in a random order.
SPLITS = {"fades-format": 240, "fades-train": 800, "fades-validation": 240, "fades-shuffled": 240}
TOKENS = [QUESTION, *ANSWERS, " seconds>"]  # added to the demo model's vocabulary as single tokens
_SIDE, _FRAMES, _FPS = 32, 4, 2


def rows(split: str, folder: Path, chance: random.Random) -> Iterator[dict[str, Any]]:
    """Yields the dataset rows of one split of the brighter-or-darker task, and saves their video clips in `folder`."""
    for index in range(SPLITS[split]):
        frames, answer = _brightening(chance), ANSWERS[index % 2]
        if answer == "darker":
            frames.reverse()
        if split == "fades-shuffled":
            chance.shuffle(frames)
        _write_clip(folder / f"{index}.mp4", frames)
        if split == "fades-format":
            answer = f"<answer>{ANSWERS[index // 2 % 2]}</answer>"
        yield {"problem": f"<video>{QUESTION}", "videos": [f"{index}.mp4"], "answer": answer}


def _brightening(chance: random.Random) -> list[PIL.Image.Image]:
    """Draws the frames of a clip in which a random polygon grows brighter."""
    tint, first, step = (
        np.array([chance.uniform(0.7, 1) for _ in "rgb"]),
        chance.randint(10, 80),
        chance.randint(40, 55),
    )
    background, radius = (chance.randint(108, 148),) * 3, chance.randint(12, 15)
    centre = (chance.randint(radius, _SIDE - radius), chance.randint(radius, _SIDE - radius))
    sides, turn = chance.choice([4, 5, 6, 40]), chance.uniform(0, 90)
    frames = []
    for number in range(_FRAMES):
        frames.append(PIL.Image.new("RGB", (_SIDE, _SIDE), background))
        fill = tuple((tint * (first + step * number)).astype(int).tolist())
        PIL.ImageDraw.Draw(frames[-1]).regular_polygon((centre, radius), sides, turn, fill)
    return frames


def _write_clip(path: Path, frames: Iterable[PIL.Image.Image]) -> None:
    import av

    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("mpeg4", rate=_FPS)
        stream.width = stream.height = _SIDE
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
