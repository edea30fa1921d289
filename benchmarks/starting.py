"""Measures start-up time: the seconds from launching `nemo-ext train` to the end of its first step.

Given several checkouts of the repository, it times them alternately.

Usage: python -m benchmarks.starting [CHECKOUT...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import spread
from nemo_ext.demo.model import write_demo_model
from nemo_ext.demo.splits import write_split

ROUNDS = 2


def seconds_to_the_first_step(checkout, settings):
    """Runs `nemo-ext train` with the code in `checkout`, and returns the seconds until it prints its first step."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "nemo_ext", "train", "tiny-grpo", *settings.split()]
        start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(Path(checkout).absolute())}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=folder, env=environment, **output) as run:
            (seconds,) = [time.perf_counter() - start for line in run.stdout if line.startswith("grpo 1/")]
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_demo_model(Path(scratch) / "model")
        settings = f"model.path={scratch}/model data.train={write_split(Path(scratch), 'format', 0)} run.steps=1 "
        settings += "data.validation=null algorithm.prompts_per_step=2 checkpoint.every=0"
        times = {checkout: [] for checkout in sys.argv[1:] or ["."]}
        for _ in range(ROUNDS + 1):
            for checkout, seconds in times.items():
                seconds.append(seconds_to_the_first_step(checkout, settings))
    for checkout, seconds in times.items():
        print(f"{checkout}: {spread(seconds[1:])} s")
