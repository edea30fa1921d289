"""Times an RL step in which generation overlaps training, and compares it with the slower of those two phases.

The trainer and the inference engine each have one core.

Usage: python -m benchmarks.overlap
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.common import SHAPES, rl_overrides, spread, write_model, write_problems
from nemo_ext.commands.train import train
from nemo_ext.config.loading import load_recipe
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.system.quiet import quiet_libraries

SHAPE, STEPS = replace(SHAPES["long-answer"], image_side=64, text_tokens=8, answer_tokens=128, prompts=3), 7


def main():
    """Runs `tiny-overlap`, and prints the time of each phase and of the whole step, leaving out the first two steps."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder / "model")
        write_problems(folder, SHAPE, SHAPE.prompts * (STEPS + 1))
        lines = read_metrics(train(load_recipe("tiny-overlap", rl_overrides(folder, SHAPE, SHAPE.prompts, STEPS))))[3:]
    phases = ("overlapped_generation", "policy_training", "weight_sync", "total_step_time")
    seconds = {phase: [line[f"timing/train/{phase}"] for line in lines] for phase in phases}
    generation, update, _, step = map(median, seconds.values())
    print(*(f"{phase} {spread(values)} s" for phase, values in seconds.items()), sep=", ")
    print(f"A step takes {step / max(generation, update):.2f} times the slower phase")


if __name__ == "__main__":
    quiet_libraries()
    main()
