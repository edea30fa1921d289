"""Compares the CPU time of a three-step training command on the local runtime and on Ray.

Every process that the command starts is counted, including those that it kills. The script also checks that both
runtimes train to the same weights.

Usage: python -m benchmarks.runtimes
"""

import argparse
import ctypes
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from nemo_ext.demo.model import write_demo_model
from nemo_ext.demo.splits import write_split

PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds(arguments):
    """Runs `nemo-ext` with the given arguments, and returns the CPU seconds that all its processes used.

    The system adds a child's time to its parent's only if the parent waits for it. So each process is also sampled
    while it runs, and the larger of the two totals is returned.
    """
    before, seen = resource.getrusage(resource.RUSAGE_CHILDREN), {}
    process = subprocess.Popen([sys.executable, "-m", "nemo_ext", *arguments], stdout=subprocess.DEVNULL)
    while True:
        for each in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                seen[each.pid] = sum(each.cpu_times()[:2])
        with suppress(subprocess.TimeoutExpired):
            if process.wait(0.1):
                raise SystemExit(f"nemo-ext {' '.join(arguments)} failed")
            break
    with suppress(ChildProcessError):
        while True:
            os.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return max(sum(after[:2]) - sum(before[:2]), sum(seen.values()))


def main():
    """Trains several times on each runtime, and prints the CPU seconds and whether the weights are identical."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    # At Ray's default low priority, any other work on the machine would starve its workers.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans become this process's children
    seconds, weights = {"local": [], "ray": []}, set()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_demo_model(folder / "model")
        common = [f"model.path={folder / 'model'}", f"data.train={write_split(folder, 'train', 0)}", "run.steps=3"]
        common += ["data.validation=null", "rewards=[nemo_ext.demo.rewards:arbitrary]"]
        for repeat in range(repeats):
            for runtime, times in seconds.items():
                run = folder / f"{runtime}-{repeat}"
                times.append(
                    cpu_seconds(["train", "tiny-grpo", *common, f"run.dir={run}", f"cluster.runtime={runtime}"])
                )
                weights.add((run / "hf" / "model.safetensors").read_bytes())
    for runtime, times in seconds.items():
        print(f"{runtime}: {median(times):.1f} CPU seconds ({min(times):.1f} to {max(times):.1f})")
    print(f"local over ray: {median(seconds['local']) / median(seconds['ray']):.2f}")
    print(f"the weights are {'the same' if len(weights) == 1 else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
