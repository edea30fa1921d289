"""Compares the step time that `nemo-ext plan` estimates with known step times.

By default, the estimates use an H100's assumed rates, and are compared with the times that NeMo-RL publishes for v0.6
in its docs/about/performance-summary.md. With --here, they use this machine's measured rates, and are compared with
real steps on this machine.

Usage: python -m benchmarks.time_model [--here]
"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.common import SHAPES, step_recipe, write_model, write_problems
from nemo_ext.commands.plan import folder_with_config
from nemo_ext.commands.train import Training
from nemo_ext.config.loading import load_recipe
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.plan.step_time import estimate_step
from nemo_ext.system.quiet import quiet_libraries

# NeMo-RL's recipes, written as overrides of ours. Its text-only models have the same decoders as our Qwen3-VL ones.
THEIRS = (
    "plan.prompt_tokens=100 plan.image_tokens=0 data.max_tokens=128 algorithm.group_size=32 algorithm.mini_batches=1 "
    "algorithm.kl_coef=0.01 train.share_prefix=false train.recompute=false train.optimizer_offload=0 "
    "train.overlap_grad_reduce=true rollout.gpu_memory=0.6 rollout.expert_parallel=false parallel.virtual_stages=1 "
    "parallel.stage_layers=null rollout.max_sequences=256 rollout.replay_routes=false"
)
SMALL = (
    "qwen3-vl-30b-a3b-grpo-geo3k algorithm.prompts_per_step=64 rollout.max_new_tokens=3996 plan.answer_tokens=3100 "
    "train.micro_batch_tokens=4096 parallel.tensor=1 parallel.pipeline=1 parallel.expert=8 rollout.tensor=2"
)
LARGE = (
    "qwen3-vl-235b-a22b-grpo-geo3k algorithm.prompts_per_step=16 rollout.max_new_tokens=8092 plan.answer_tokens=5600 "
    "train.micro_batch_tokens=8192 parallel.tensor=2 parallel.context=2 parallel.pipeline=8 parallel.expert=16 "
    "rollout.tensor=16"
)
ONE_OFF = "rollout.placement=separate rollout.overlap=true"
# For each published run: its seconds per step, and our recipe and overrides that match it.
PUBLISHED = {
    "30B on 32 GPUs": (192, f"{SMALL} cluster.nodes=4"),
    "30B on 32, one step stale": (
        152,
        f"{SMALL} cluster.nodes=4 {ONE_OFF} rollout.gpus=16 rollout.gpu_memory=0.8 parallel.pipeline=2",
    ),
    "30B on 192, eight steps stale": (
        34.5,
        f"{SMALL} cluster.nodes=24 rollout.placement=separate rollout.max_staleness=8 rollout.gpus=64 "
        "rollout.gpu_memory=0.8 algorithm.mini_batches=4",
    ),
    "235B on 128": (395, f"{LARGE} cluster.nodes=16"),
    "235B on 256": (312, f"{LARGE} cluster.nodes=32"),
    "235B on 256, one step stale": (
        231,
        f"{LARGE} cluster.nodes=32 {ONE_OFF} rollout.gpus=128 rollout.tensor=8 rollout.gpu_memory=0.88 "
        "parallel.tensor=4 parallel.context=1",
    ),
}


def planned_like_nemo_rl(case):
    """Returns the estimated step time for one of NeMo-RL's published runs. `case` is a key of `PUBLISHED`."""
    name, *overrides = PUBLISHED[case][1].split()
    recipe = load_recipe(name, [*THEIRS.split(), *overrides])
    with tempfile.TemporaryDirectory() as scratch:
        return estimate_step(recipe, Pretrained(folder_with_config(recipe.model.path, Path(scratch))))


class Enough(Exception):
    """Raised to stop the training run once enough steps have been measured."""


def planned_and_measured(name, rounds=3):
    """Returns the estimated step time for the workload `SHAPES[name]`, and the measured median seconds of each phase.

    The measurements are of `rounds` real steps on this machine, after one step of warm-up.
    """
    steps = []

    def listen(step, metrics):
        if step > 1:
            steps.append(metrics)
        if len(steps) == rounds:
            raise Enough

    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch) / "model")
        write_problems(Path(scratch), SHAPES[name], SHAPES[name].prompts * (rounds + 2))
        recipe = step_recipe(Path(scratch), name)
        planned, training = estimate_step(recipe, model), Training(recipe)
        training.listeners.append(listen)
        with suppress(Enough):
            training.run()
    phases = ("total_step_time", *planned.phases)
    return planned, {phase: median(step[f"timing/train/{phase}"] for step in steps) for phase in phases}


def by_phase(seconds):
    """Formats a mapping from phase names to seconds as one line of text."""
    return ", ".join(f"{phase} {value:.3g}" for phase, value in seconds.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--here", action="store_true")
    arguments = parser.parse_args()
    quiet_libraries()
    for case in SHAPES if arguments.here else PUBLISHED:
        if arguments.here:
            planned, measured = planned_and_measured(case)
            real = measured.pop("total_step_time")
            print(f"{case}: measured {by_phase(measured)}; {planned.assumptions[0]}")
        else:
            planned, real = planned_like_nemo_rl(case), PUBLISHED[case][0]
        ratio = planned.seconds / real
        print(f"{case}: estimated {planned.seconds:.3g} s, {ratio:.2f} of {real:.3g} ({by_phase(planned.phases)})")
