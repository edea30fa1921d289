"""Tool functions that the tests' recipes name by import path.

The tools' worker process has to import this module, so it imports little. A tool's docstring is the description that
the model is shown.
"""

import asyncio
import ctypes
import gc
import os
import sys
import threading
import time
from pathlib import Path
from typing import Annotated, Literal

from PIL import Image
from pydantic import Field

LOOPS = set()


def blur(image: Image.Image, radius: Annotated[int, Field(ge=1, description="Pixels")], how: Literal["a", "b"] = "a"):
    """Blur the
    picture."""
    return [f"{radius}{how}", image.convert("L")]


async def look_up(word: str):
    LOOPS.add(asyncio.get_running_loop())
    return {"word": word}


def state():
    """What earlier calls have left in the tools' process."""
    gc.collect()
    return {"loops": len(LOOPS), "threads": threading.active_count(), "process": os.getpid()}


def misbehave(how: str):
    while how == "spin":
        pass
    {
        "raise": lambda: 1 / 0,
        "exit": sys.exit,
        "sleep": lambda: time.sleep(2),
        "keep the GIL": lambda: ctypes.PyDLL(None).sleep(600),
        "crash": lambda: os._exit(1),
    }[how]()


def echo(text: str):
    return text


def meet(file: str):
    """Stays in flight the first time, and replies the second."""
    if not Path(file).exists():
        Path(file).touch()
        time.sleep(600)
    return "again"


def wait_for(file: str):
    while not Path(file).exists():
        time.sleep(0.01)
    return "there"


class SlowDisk:
    load = update = staticmethod(time.sleep)
