"""Trains a tiny recipe for a test, and stops the run as soon as it has learnt its task."""

import signal
import time
from pathlib import Path
from typing import NamedTuple

from nemo_ext.core.errors import Suspended
from nemo_ext.run.monitor.metrics import METRICS_FILE, read_metrics
from tests.support.command import Command

ACCURACY = "validation/accuracy"
_MOST_SECONDS = 2400


class Learnt(NamedTuple):
    """The part of a run up to the first validation that passed."""

    before: float  # the accuracy at step 0
    after: float  # the accuracy at that validation
    steps: list[dict]  # the metrics of each step from 1 to that one
    checkpoint: Path  # the checkpoint of that step


def train_until_accuracy_exceeds(bar, recipe, *overrides, cwd):
    """Trains a recipe in `cwd / "run"` until its held-out accuracy is above `bar`, and fails if it ends before that.

    The run keeps the recipe's own length and schedule, and saves a checkpoint at each validation.
    """
    saving = ("validation.every=10", "checkpoint.every=10", "checkpoint.keep_last=99")
    with Command("train", recipe, *overrides, *saving, "run.dir=run", cwd=cwd) as command:
        return stop_once_accuracy_exceeds(bar, command, cwd / "run")


def stop_once_accuracy_exceeds(bar, command, folder):
    """Stops a command once its run in `folder` has a held-out accuracy above `bar`, and fails if it ends before that.

    Any later steps are ignored, so the result does not depend on when the signal arrives.
    """

    def passing():
        lines = read_metrics(folder) if (folder / METRICS_FILE).exists() else []
        return next((line for line in lines[1:] if line.get(ACCURACY, 0) > bar), None)

    deadline = time.monotonic() + _MOST_SECONDS
    while command.process.poll() is None and not passing():
        assert time.monotonic() < deadline, command.output
        time.sleep(0.5)
    command.process.send_signal(signal.SIGTERM)
    assert command.process.wait(300) in (0, Suspended.exit_status) and passing(), command.output
    step = passing()["step"]
    first, *steps = read_metrics(folder)[: step + 1]
    print(f"accuracy from {first[ACCURACY]:.2f} to {steps[-1][ACCURACY]:.2f} in {step} steps")
    return Learnt(first[ACCURACY], steps[-1][ACCURACY], steps, folder / "checkpoints" / f"step-{step:06}")
