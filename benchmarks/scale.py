"""SIMULATES RL steps of Qwen3-VL-30B-A3B on many GPUs, to estimate the step time at a given staleness bound.

The driver, the rollout buffer, the rewards, packing and Ray are real. The inference engines and the trainer's ranks
only sleep; see simulated.py. The trainer has 1.5 times as many GPUs as the replicas. At staleness 0, all of those GPUs
alternate between generating and training.

Usage: python -m benchmarks.scale REPLICAS STALENESS [--speed N]
"""

import argparse
import json
import os
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest import mock

from benchmarks.simulated import (
    GROUP_SIZE,
    LONGEST,
    PROMPT_TOKENS,
    Hardware,
    HostedReplica,
    tokens_per_second_when_full,
)
from nemo_ext.commands.train import Training
from nemo_ext.config.loading import load_recipe
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.workers import Workers
from nemo_ext.runtime.actors import ActorTeam, Supervision
from nemo_ext.runtime.handles import results
from nemo_ext.runtime.ray_actor import RayActor
from nemo_ext.system.quiet import quiet_libraries

ANSWERS, HOSTS, RANKS = 4096, 2, 2


class Enough(Exception):
    """Raised to stop the run after the last measured step, while it is still admitting prompts as in mid-run."""


def simulated_workers(hardware, trainer_gpus, runtime, recipe, layout, supervision, trains):
    """Starts simulated trainer ranks and inference engines as Ray actors, and returns them as the run's `Workers`.

    With its first two arguments bound, it replaces `nemo_ext.run.workers.workers_on`.
    """
    supervision, each = Supervision(supervision.logs, 3600), layout.replicas // HOSTS
    ranks = [RayActor(f"rank {index}", supervision) for index in range(RANKS)]
    hosts = [RayActor(f"host {index}", supervision, concurrency=3 * each) for index in range(HOSTS)]
    starting = [rank.create("benchmarks.simulated:SimulatedRank", {}, hardware, trainer_gpus / RANKS) for rank in ranks]
    results([*starting, *(host.create("benchmarks.simulated:EngineHost", {}, hardware, each) for host in hosts)])
    workers = Workers(recipe, layout, Pretrained(recipe.model.path), ActorTeam(ranks), "")
    workers.replicas = [HostedReplica(host, index) for host in hosts for index in range(each)]
    return workers


def write_recipe(folder, replicas, staleness):
    """Writes a tiny model and a dataset to `folder`, and returns the recipe of the simulated run."""
    write_demo_model(folder / "model")
    with (folder / "rows.jsonl").open("w") as rows:
        for index in range(ANSWERS):
            print(json.dumps({"problem": f"{index:04}".ljust(PROMPT_TOKENS - 12, "7")}), file=rows)
    overrides = (
        f"model.path={folder / 'model'} data.train={folder / 'rows.jsonl'} data.validation=null data.max_tokens=1024 "
        f"run.dir={folder / 'run'} run.steps=1000 checkpoint.every=0 monitor.snapshot_every=0 "
        f"algorithm.prompts_per_step={ANSWERS // GROUP_SIZE} algorithm.group_size={GROUP_SIZE} "
        f"rollout.max_new_tokens={LONGEST} rollout.max_sequences=256 rollout.replicas={replicas} "
        f"rollout.max_staleness={staleness} rollout.placement={'separate' if staleness else 'colocated'} "
        f"rewards=[nemo_ext.demo.rewards:arbitrary] cluster.cpu_ranks={RANKS} train.micro_batch_tokens=16384 "
        "cluster.runtime=ray rollout.lead=full"
    )
    return load_recipe("tiny-grpo", overrides.split())


def simulate(replicas, staleness, hardware):
    """Runs the simulation, and prints the modelled step time, the engines' utilisation and the answers' staleness."""
    gpus, trainer_gpus = 5 * replicas, 3 * replicas
    if not staleness:
        replicas, trainer_gpus = gpus // 2, gpus
    # The first staleness + 1 batches all start together, so step times repeat in waves of that many steps. Only whole
    # waves are measured, and the first is left out.
    wave = staleness + 1
    last = wave + wave * -(-3 // wave)
    ends, lines = {}, {}

    def listen(step, metrics):
        ends[step], lines[step] = time.monotonic(), metrics
        if step == last:
            raise Enough

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("nemo_ext.run.workers.workers_on", partial(simulated_workers, hardware, trainer_gpus)),
        suppress(Enough),
    ):
        training = Training(write_recipe(Path(scratch), replicas, staleness))
        training.listeners.append(listen)
        training.run()

    measured = [lines[step] for step in range(wave + 1, last + 1)]
    step = (ends[last] - ends[wave]) * hardware.speed / len(measured)
    tokens = fmean(line["train/answer_tokens"] for line in measured)
    decoded = fmean(line["performance/decoded_tokens"] for line in measured)
    could = replicas * tokens_per_second_when_full(hardware) * step
    print(
        f"SIMULATED at {hardware.speed:g} times real time, steps {wave + 1} to {last}: {gpus} GPUs, "
        f"{replicas} replicas, bound {staleness}: a step takes {step:.1f} s; "
        f"engines decode {decoded / could:.0%} of what they could; "
        f"staleness {fmean(line['train/staleness'] for line in measured):.1f}, "
        f"at most {max(line['train/staleness_max'] for line in lines.values() if 'train/loss' in line)}; "
        f"answers of {tokens:.0f} tokens; driver {max(line['memory/driver_gb'] for line in measured):.1f} GB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replicas", type=int, help="a multiple of 4")
    parser.add_argument("staleness", type=int)
    parser.add_argument("--speed", type=float, default=1, help="shorten the sleeps, which magnifies the driver's time")
    parser.add_argument("--free-refit", action="store_true", help="a change of weights costs the engines nothing")
    arguments = parser.parse_args()
    quiet_libraries()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    costs = {"refit_seconds": 0, "rebuilds_caches": False} if arguments.free_refit else {}
    simulate(arguments.replicas, arguments.staleness, Hardware(arguments.speed, **costs))
