"""Runs the tests and benchmarks that need only one GPU, without Ray, Transformer Engine or vLLM, in under ten minutes.

The results go into one Markdown report. With --rehearse, the same tests and benchmarks run on the CPU at toy sizes,
which checks the scripts and measures nothing.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from nemo_ext.config.requirements import installed_version

ROOT = Path(__file__).parents[1]
TESTS = {
    "attention": "tests/unit/models/test_kernels.py",
    "Triton kernels": "tests/gpu/test_triton.py",
    "an update": "tests/parity/test_layouts.py",
    "LoRA": "tests/parity/test_lora.py",
    "offloading": "tests/parity/test_training_step.py",
    "saving and loading": "tests/parity/test_checkpoints.py",
    "the demo": "tests/learning/test_demo.py",
}
BENCHMARKS = {
    "loss beside Liger": "loss",
    "layer kernels' speed": "layer_kernels",
    "attention's speed": "attention",
    "an update's speed": "update",
}
PACKAGES = ("torch", "triton", "transformers", "megatron-core", "liger-kernel", "nvidia-cutlass-dsl", "fla-core")
TEST_SECONDS, ALL_SECONDS = 240, 570
REHEARSAL_SECONDS = 3600


@dataclass(frozen=True)
class Result:
    """The outcome, duration and printed output of one part of the GPU check, which is a test file or a benchmark."""

    part: str
    outcome: str  # "passed", "FAILED" or "OUT OF TIME"
    seconds: float
    output: str


def run(part, arguments, deadline):
    """Runs one part of the GPU check as a Python subprocess with the given arguments, and returns its `Result`.

    `deadline` is a `time.monotonic` value. The subprocess has its own process group, which is killed when the part ends
    or runs out of time.
    """
    start = time.monotonic()
    # With CI set, a test that would be skipped fails instead.
    variables = os.environ | {"CI": "true", "PYTHONUNBUFFERED": "1", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        options = {"stdout": output, "stderr": output, "env": variables, "cwd": ROOT, "process_group": 0}
        process = subprocess.Popen([sys.executable, *arguments], **options)
        try:
            outcome = "FAILED" if process.wait(max(deadline - start, 0)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        print(f"{part}: {outcome}", flush=True)
        return Result(part, outcome, time.monotonic() - start, output.read())


def run_parts(parts, rehearse):
    """Runs the named tests and benchmarks, and returns their results.

    The tests run first, in parallel. The benchmarks then run one at a time, so that each has the GPU to itself.
    """
    start = time.monotonic()
    end_of_tests = start + (REHEARSAL_SECONDS if rehearse else TEST_SECONDS)
    end = start + (REHEARSAL_SECONDS if rehearse else ALL_SECONDS)
    marks = "gpu_check and not gpu" if rehearse else "gpu_check and gpu"
    pytest = ["-m", "pytest", "-q", "-s", "--tb=short", "-p", "no:cacheprovider", "-m", marks]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        tests = [pool.submit(run, part, [*pytest, TESTS[part]], end_of_tests) for part in parts if part in TESTS]
    results = [test.result() for test in tests]
    for part in parts:
        if part in BENCHMARKS:
            flags = ["--rehearse"] if rehearse else []
            results.append(run(part, ["-m", "benchmarks.h100", BENCHMARKS[part], *flags], end))
    return results


def report(results, machine, seconds):
    """Returns the GPU check's report as Markdown: package versions, a table of outcomes, and each part's output."""
    versions = ", ".join(f"{package} {installed_version(package) or 'missing'}" for package in PACKAGES)
    lines = ["# GPU check", "", f"{machine}; {versions}. It took {seconds:.0f} s.", ""]
    lines += ["| Part | Outcome | Seconds |", "|---|---|---|"]
    lines += [f"| {result.part} | {result.outcome} | {result.seconds:.0f} |" for result in results]
    for result in results:
        lines += ["", f"## {result.part}", "", "```", result.output.strip(), "```"]
    return "\n".join(lines) + "\n"


def main():
    """Runs the GPU check from the command line and writes its report. Exits with status 1 unless every part passed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU")
    parser.add_argument("--only", action="append", choices=[*TESTS, *BENCHMARKS], help="run this part; repeatable")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"), help="the report")
    given = parser.parse_args()
    if given.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error("there is no GPU here; `make gpu-check ARGS=--rehearse` checks the check on a CPU")
    given.out.parent.mkdir(parents=True, exist_ok=True)

    start = time.monotonic()
    results = run_parts(given.only or [*TESTS, *BENCHMARKS], given.rehearse)
    machine = "A rehearsal on a CPU, which measures nothing" if given.rehearse else torch.cuda.get_device_name()
    given.out.write_text(report(results, machine, time.monotonic() - start), encoding="utf-8")
    print(f"The report is {given.out}")
    sys.exit(any(result.outcome != "passed" for result in results))


if __name__ == "__main__":
    main()
