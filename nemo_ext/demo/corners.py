"""Generates a task for tool use: name the pattern in one corner of a picture.

The patterns are too fine to survive the downscaling of the picture that the model is shown, so the model must call the
zoom tool on the right corner.
"""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from nemo_ext.envs.tools.builtin import zoom
from nemo_ext.envs.tools.dialects import Qwen
from nemo_ext.envs.tools.function import Frame

_SIDE = 64  # a corner's side in pixels; the recipe scales the whole picture down to this size
_Y, _X = np.indices((_SIDE, _SIDE))
PATTERNS = {"rows": (-1) ** _Y, "columns": (-1) ** _X, "checks": (-1) ** (_X + _Y), "plain": 0 * _X}
CORNERS = {
    "top left": [0, 0, 500, 500],
    "top right": [500, 0, 1000, 500],
    "bottom left": [0, 500, 500, 1000],
    "bottom right": [500, 500, 1000, 1000],
}
SPLITS = {"corners-traces": 1200, "corners-habit-traces": 1200, "corners-train": 1200, "corners-validation": 240}
_HABIT = 0.7  # the probability that a "habit" trace zooms into the top left, whatever the question asks
_OPENING, _TOOL = "Name the pattern in this corner:", Qwen.names["zoom"]
# The strings that are added to the demo model's vocabulary as single tokens.
TOKENS = [_OPENING, " top", " bottom", " left", " right", *PATTERNS, "Tools: ", _TOOL, "tool", ", ", "500", "1000"]
TOKENS += ['<tool_call>{"name": "', '", "arguments": {"bbox_2d": [', "]}}</tool_call>"]


def _anywhere(_asked: str, chance: random.Random) -> str:
    """Picks a random corner for an SFT example's zoom tool call, whichever corner of the picture is asked about.

    A model learns from such examples to ignore the question. RL undoes that slowly, and not with every seed.
    """
    return chance.choice(list(CORNERS))


def _mostly_top_left(asked: str, chance: random.Random) -> str:
    """Picks a picture's corner for an SFT example's zoom tool call: usually the top left, or else the one asked about.

    A model learns from such examples to read the question, but its likeliest zoom is still the same for every question.
    """
    return "top left" if chance.random() < _HABIT else asked


# How each split of SFT traces picks the corner to zoom into. The traces teach the model to call the tool and read its
# result. Zooming into the corner that the question names is left for RL to teach.
_TRACES = {"corners-traces": _anywhere, "corners-habit-traces": _mostly_top_left}


def rows(split: str, folder: Path, chance: random.Random) -> Iterator[dict[str, Any]]:
    """Yields the dataset rows of one split of the corners task, and saves their pictures in `folder`.

    The task is to name the pattern in one corner of a picture. A `-traces` split holds worked examples for SFT, most of
    them with a zoom call. The other splits hold questions and their answers.
    """
    for index in range(SPLITS[split]):
        patterns, corner = {name: chance.choice(list(PATTERNS)) for name in CORNERS}, chance.choice(list(CORNERS))
        picture, question = _draw(list(patterns.values()), chance), f"<image>{_OPENING} {corner}"
        picture.save(folder / f"{index}.png", compress_level=1)
        row = {"problem": question, "images": [f"{index}.png"], "answer": patterns[corner]}
        if split not in _TRACES:
            yield row
        elif index % 8 == 0:  # these rows offer no tool, and teach the model to answer at once in that case
            yield row | {"answer": f"<answer>{row['answer']}</answer>"}
        else:
            seen = _TRACES[split](corner, chance)
            zoom(picture, Frame(Qwen.frame), [*CORNERS[seen]]).save(folder / f"{index}-zoom.png", compress_level=1)
            messages = [
                {"role": "user", "content": question},
                {"role": "assistant", "tool_calls": [{"name": _TOOL, "arguments": {"bbox_2d": CORNERS[seen]}}]},
                {"role": "tool", "content": "<image>"},
                {"role": "assistant", "content": f"<answer>{patterns[seen]}</answer>"},
            ]
            yield {"messages": messages, "images": [f"{index}.png", f"{index}-zoom.png"], "tools": [{"name": _TOOL}]}


def _draw(patterns: list[str], chance: random.Random) -> PIL.Image.Image:
    """Draws a picture with a fine pattern, such as stripes or checks, in each corner.

    `patterns` names those of the top left, top right, bottom left and bottom right.
    """
    # Halving the resolution averages the patterns away. They fade towards their edges, which would otherwise stay
    # visible in the smaller picture.
    fading = np.outer(*[np.hanning(_SIDE)] * 2)
    a, b, c, d = (PATTERNS[name] * fading * chance.uniform(70, 100) for name in patterns)
    grain = np.random.default_rng(chance.getrandbits(32)).normal(0, 3, (2 * _SIDE, 2 * _SIDE))
    colour = np.array([chance.randint(113, 143) for _ in "rgb"])
    return PIL.Image.fromarray(((np.block([[a, b], [c, d]]) + grain)[..., None] + colour).clip(0, 255).astype(np.uint8))
