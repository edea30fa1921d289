"""Reward functions that the tests' recipes name by import path."""

import asyncio
import os
import time
from pathlib import Path


def by_row(response, row, bonus=0):
    return len(response) + row["points"] + bonus


def unruly(response):
    if response == "hang":
        time.sleep(600)
    if response == "die":
        os._exit(1)
    return 1 / len(response) if response != "nan" else float("nan")


async def patient(response, folder):
    """An async reward that returns the response's length, but only once three calls have started.

    So it finishes only if a group's answers are scored concurrently. For the response "hang" it never returns.
    """
    (Path(folder) / response).touch()
    while response == "hang" or len(os.listdir(folder)) < 3:
        await asyncio.sleep(0.01)
    return len(response)
