"""Checks a training run for memory leaks, by comparing all its processes' host memory at step 50 and at step 300.

Each step trains on new images, of different sizes.

Usage: python -m benchmarks.host_memory
"""

import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL.Image
import psutil


def memory(root):
    """Returns the memory in GB of the process `root` and all its descendants.

    It sums their proportional set sizes, so that shared memory, such as Ray's object store, counts only once.
    """
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e9


def main():
    """Trains for 305 steps on generated images, and prints the run's memory around steps 50 and 300."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (folder / "rows.jsonl").open("w") as rows:
            for index in range(600):
                width, height = random.integers(600, 1200, 2)
                PIL.Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize((width, height)).save(
                    folder / f"{index}.jpg"
                )
                print(json.dumps({"problem": "What is it?", "images": [f"{index}.jpg"]}), file=rows)
        settings = (
            "model.path=demo:random data.train=rows.jsonl data.validation=null run.steps=305 "
            "algorithm.prompts_per_step=2 "
            "algorithm.group_size=4 rewards=[nemo_ext.demo.rewards:arbitrary] checkpoint.every=40"
        )
        command = [sys.executable, "-m", "nemo_ext", "train", "tiny-grpo", *settings.split()]
        readings = {50: [], 300: []}
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout:
                step = int(line.split()[1].partition("/")[0])
                for mark, values in readings.items():
                    if mark - 5 < step <= mark:
                        values.append(memory(psutil.Process(run.pid)))
    early, late = map(statistics.median, readings.values())
    print(f"step 50: {early:.3f} GB, step 300: {late:.3f} GB, {late / early - 1:+.1%}")


if __name__ == "__main__":
    main()
