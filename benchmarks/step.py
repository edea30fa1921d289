"""A whole GRPO step beside TRL's: python -m benchmarks.step [SHAPE...]

Both run in processes of their own and take turns, a step each, after one step of warm-up.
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
# Sequences in TRL's micro-batch, its experts' implementation, and whether it gets our options for malloc.
TRL_SETTINGS = {"image-heavy": "2,eager,malloc", "document": "1,eager,malloc", "long-answer": "2,eager,malloc"}


def hand_in(total, generation, update, peak_gb):
    """Called by a contender after each step. Returns when it is its turn again."""
    rest = total - generation - update
    print(MARK + json.dumps({"step": total, "generation": generation, "update": update, "rest": rest, "GB": peak_gb}))
    sys.stdout.flush()
    if not sys.stdin.readline():
        sys.exit()


def run_ours(folder, name):
    from nemo_ext.commands.train import Training

    def after_step(step, metrics):
        if step:
            seconds = [metrics[f"timing/train/{part}"] for part in ("total_step_time", "generation", "policy_training")]
            hand_in(*seconds, max(metrics["memory/update_gb"], metrics["memory/refit_gb"]))

    training = Training(step_recipe(Path(folder), name))
    training.listeners.append(after_step)
    training.run()


def compare(name, rounds, trl_settings):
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
