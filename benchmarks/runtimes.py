"""CPU seconds of three tiny steps on each runtime, for the whole command: python -m benchmarks.runtimes

It counts every process that the command starts, those that it kills included, and compares the weights.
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
    """Runs the command. A process that nobody waits for is not in its parent's account, so each is also sampled."""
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - or any other work on the machine starves its workers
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
