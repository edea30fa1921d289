"""Times a whole GRPO step of nemo-ext and of TRL, on the same model and data.

Each trainer runs in its own process. They alternate, one step at a time, after one step of warm-up.

Usage: python -m benchmarks.step [SHAPE...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.common import SHAPES, spread, step_recipe, write_model, write_problems
from nemo_ext.system.quiet import quiet_libraries

MARK = "STEP "
# For each shape: the sequences in TRL's micro-batch, its experts' implementation, and whether it uses our malloc
# options.
TRL_SETTINGS = {"image-heavy": "2,eager,malloc", "document": "1,eager,malloc", "long-answer": "2,eager,malloc"}


def hand_in(total, generation, update, peak_gb):
    """Reports one step's seconds and peak memory to the parent process, and blocks until told to run the next step.

    Each trainer under comparison calls this after every step. The report goes to stdout, and a line on stdin is the
    signal to go on. The process exits when stdin is closed.
    """
    rest = total - generation - update
    print(MARK + json.dumps({"step": total, "generation": generation, "update": update, "rest": rest, "GB": peak_gb}))
    sys.stdout.flush()
    if not sys.stdin.readline():
        sys.exit()


def run_ours(folder, name):
    """Trains with nemo-ext on the workload `SHAPES[name]`, and reports each step's timings through `hand_in`."""
    from nemo_ext.commands.train import Training

    def after_step(step, metrics):
        if step:
            seconds = [metrics[f"timing/train/{part}"] for part in ("total_step_time", "generation", "policy_training")]
            hand_in(*seconds, max(metrics["memory/update_gb"], metrics["memory/refit_gb"]))

    training = Training(step_recipe(Path(folder), name))
    training.listeners.append(after_step)
    training.run()


def compare(name, rounds, trl_settings):
    """Times `rounds` steps of nemo-ext and of TRL on the workload `SHAPES[name]`, and prints each trainer's results.

    TRL runs once for each string in `trl_settings`, or by default with the workload's entry in `TRL_SETTINGS`.
    """
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        write_model(Path(folder) / "model")
        write_problems(Path(folder), SHAPES[name], SHAPES[name].prompts * (rounds + 2))
        programs = {"nemo-ext": f"from benchmarks.step import run_ours; run_ours({folder!r}, {name!r})"}
        for settings in trl_settings or [TRL_SETTINGS[name]]:
            programs[f"TRL {settings}"] = (
                f"from benchmarks.trl_step import run; run({folder!r}, {name!r}, {settings!r})"
            )
        processes, steps = {}, {who: [] for who in programs}
        for _ in range(rounds + 1):
            for who, program in programs.items():
                if who in processes:
                    print(file=processes[who].stdin, flush=True)
                else:
                    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                    processes[who] = running.enter_context(subprocess.Popen([sys.executable, "-c", program], **pipes))
                line = next(line for line in processes[who].stdout if line.startswith(MARK))
                steps[who].append(json.loads(line.removeprefix(MARK)))
    ours = median(step["step"] for step in steps["nemo-ext"][1:])
    for who, (_, *timed) in steps.items():
        parts = (f"{part} {spread([step[part] for step in timed])} s" for part in timed[0] if part != "GB")
        peak, ratio = max(step["GB"] for step in timed), median(step["step"] for step in timed) / ours
        print(f"{name}, {who}: {', '.join(parts)}, trainer's peak {peak:.2f} GB, {ratio:.2f}x our step", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl-settings", nargs="+", metavar="SETTINGS", help="such as 4,eager 8,grouped_mm,malloc")
    arguments = parser.parse_args()
    quiet_libraries()
    for shape in arguments.shapes:
        compare(shape, arguments.rounds, arguments.trl_settings)
