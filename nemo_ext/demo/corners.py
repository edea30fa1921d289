"""A task for tools: name the pattern in a corner. It is too fine to survive at the size that the model is shown."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from nemo_ext.envs.tools.builtin import zoom
from nemo_ext.envs.tools.dialects import Qwen
from nemo_ext.envs.tools.function import Frame

_SIDE = 64  # of a corner; the recipe shows the whole picture at this size
_Y, _X = np.indices((_SIDE, _SIDE))
PATTERNS = {"rows": (-1) ** _Y, "columns": (-1) ** _X, "checks": (-1) ** (_X + _Y), "plain": 0 * _X}
CORNERS = {
    "top left": [0, 0, 500, 500],
    "top right": [500, 0, 1000, 500],
    "bottom left": [0, 500, 500, 1000],
    "bottom right": [500, 500, 1000, 1000],
}
SPLITS = {"corners-traces": 1200, "corners-habit-traces": 1200, "corners-train": 1200, "corners-validation": 240}
_HABIT = 0.7
_OPENING, _TOOL = "Name the pattern in this corner:", Qwen.names["zoom"]
TOKENS = [_OPENING, " top", " bottom", " left", " right", *PATTERNS, "Tools: ", _TOOL, "tool", ", ", "500", "1000"]
TOKENS += ['<tool_call>{"name": "', '", "arguments": {"bbox_2d": [', "]}}</tool_call>"]


def _anywhere(_asked: str, chance: random.Random) -> str:
    """A model learns from such traces to ignore the question, which RL undoes slowly, and not with every seed."""
    return chance.choice(list(CORNERS))


def _mostly_top_left(asked: str, chance: random.Random) -> str:
    """From these it learns to read the question, but its likeliest zoom is still the same for all."""
    return "top left" if chance.random() < _HABIT else asked


# Where each kind of trace zooms. They show how to zoom and read; to look where it is asked is left for RL.
_TRACES = {"corners-traces": _anywhere, "corners-habit-traces": _mostly_top_left}


def rows(split: str, folder: Path, chance: random.Random) -> Iterator[dict[str, Any]]:
    """Yields questions, or for the traces worked examples, saving their pictures in `folder`."""
    for index in range(SPLITS[split]):
        patterns, corner = {name: chance.choice(list(PATTERNS)) for name in CORNERS}, chance.choice(list(CORNERS))
        picture, question = _draw(list(patterns.values()), chance), f"<image>{_OPENING} {corner}"
        picture.save(folder / f"{index}.png", compress_level=1)
        row = {"problem": question, "images": [f"{index}.png"], "answer": patterns[corner]}
        if split not in _TRACES:
            yield row
        elif index % 8 == 0:  # with no tool on offer, it is to answer at once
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
    # Halving cancels the patterns. They fade towards their edges, which would otherwise leave a trace.
    fading = np.outer(*[np.hanning(_SIDE)] * 2)
    a, b, c, d = (PATTERNS[name] * fading * chance.uniform(70, 100) for name in patterns)
    grain = np.random.default_rng(chance.getrandbits(32)).normal(0, 3, (2 * _SIDE, 2 * _SIDE))
    colour = np.array([chance.randint(113, 143) for _ in "rgb"])
    return PIL.Image.fromarray(((np.block([[a, b], [c, d]]) + grain)[..., None] + colour).clip(0, 255).astype(np.uint8))
