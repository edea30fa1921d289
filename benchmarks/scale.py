"""SIMULATES RL steps of Qwen3-VL-30B-A3B on many GPUs, to estimate the answer tokens trained a second for each GPU.

The driver, the rollout buffer, the rewards, packing and Ray are real. The inference engines, the trainer's ranks and
the media workers compute nothing; see simulated.py. Every prompt has an image, and every token has its expert routes.
At staleness 0, all the GPUs alternate between generating and training.

Usage: python -m benchmarks.scale [--gpus 640] [--replicas 38] [--replica-gpus 8] [--bound 8] [--lead 4.4]
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest import mock

import PIL.Image

from benchmarks.simulated import GROUP_SIZE, LONGEST, PROMPT_TOKENS, Hardware, HostedReplica
from benchmarks.simulated_bulk import StandIn
from benchmarks.simulated_clock import running_clock
from nemo_ext.commands.train import Training
from nemo_ext.config.loading import load_recipe
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.media_workers import MediaPool
from nemo_ext.run.workers import Workers
from nemo_ext.runtime.actors import ActorTeam, Supervision
from nemo_ext.runtime.handles import results
from nemo_ext.runtime.ray_actor import RayActor
from nemo_ext.system.quiet import quiet_libraries

HOSTS, RANKS = 2, 2  # the processes that stand for all the engines, and for all the trainer's ranks
_IMAGE_AND_TEMPLATE_TOKENS = 784 + 14


class Enough(Exception):
    """Raised to stop the run after the last measured step, while it is still admitting prompts as in mid-run."""


def simulated_workers(hardware, clock, trainer_gpus, runtime, recipe, layout, supervision, trains):
    """Starts simulated trainer ranks, engines and a media worker as Ray actors, and returns them as `Workers`.

    With its first three arguments bound, it replaces `nemo_ext.run.workers.workers_on`.
    """
    supervision, each = Supervision(supervision.logs, 3600), layout.replicas // HOSTS
    ranks = [RayActor(f"rank {index}", supervision) for index in range(RANKS)]
    hosts = [RayActor(f"host {index}", supervision, concurrency=3 * each) for index in range(HOSTS)]
    media = RayActor("media worker", supervision)
    starting = [media.create("benchmarks.simulated:SimulatedMediaWorker", {})]
    starting += [
        own.create("benchmarks.simulated:SimulatedRank", {}, hardware, clock, trainer_gpus / RANKS) for own in ranks
    ]
    starting += [host.create("benchmarks.simulated:EngineHost", {}, hardware, clock, each) for host in hosts]
    results(starting)
    workers = Workers(recipe, layout, Pretrained(recipe.model.path), ActorTeam(ranks), "")
    workers.replicas = [HostedReplica(host, index, clock) for host in hosts for index in range(each)]
    workers.media_pool = MediaPool([media] * 8)
    return workers


def write_recipe(folder, replicas, slots, given):
    """Writes a tiny model and a dataset to `folder`, and returns the recipe of the simulated run."""
    write_demo_model(folder / "model")
    PIL.Image.new("RGB", (64, 64)).save(folder / "image.png")
    with (folder / "rows.jsonl").open("w") as rows:
        for index in range(given.answers):
            problem = f"{index:04}".ljust(PROMPT_TOKENS - _IMAGE_AND_TEMPLATE_TOKENS, "7")
            print(json.dumps({"problem": f"<image>{problem}", "images": ["image.png"]}), file=rows)
    overrides = (
        f"model.path={folder / 'model'} data.train={folder / 'rows.jsonl'} data.validation=null data.max_tokens=1024 "
        f"run.dir={folder / 'run'} run.steps=1000 checkpoint.every=0 monitor.snapshot_every=0 "
        f"algorithm.prompts_per_step={given.answers // GROUP_SIZE} algorithm.group_size={GROUP_SIZE} "
        f"rollout.max_new_tokens={LONGEST} rollout.max_sequences={slots} rollout.replicas={replicas} "
        f"rollout.max_staleness={given.bound} rollout.placement={'separate' if given.bound else 'colocated'} "
        f"rewards=[nemo_ext.demo.rewards:arbitrary] cluster.cpu_ranks={RANKS} train.micro_batch_tokens=16384 "
        f"cluster.runtime=ray rollout.replay_routes=true rollout.lead={min(given.lead, given.bound) or 'auto'}"
    )
    return load_recipe("tiny-grpo", overrides.split())


def simulate(given, hardware):
    """Runs the simulation, and prints the tokens trained, the answers' staleness and the driver's load."""
    replicas, trainer_gpus = given.replicas, given.gpus - given.replicas * hardware.gpus
    if not given.bound:
        replicas, trainer_gpus = given.gpus // hardware.gpus, given.gpus
    # The first batches all start together, so step times repeat in waves of bound + 1 steps. Only whole waves are
    # measured, and the first is left out, which also has more than its share of short answers.
    wave = given.bound + 1
    last = wave + wave * -(-3 // wave)
    lines = {}

    def listen(step, metrics):
        lines[step] = metrics | {"end": clock.now(), "cpu": time.process_time(), "bulk": StandIn.bytes_in_driver}
        if step:
            print(f"step {step} of {last}: {describe(lines, step - 1, step, given.gpus)}", file=sys.stderr)
        if step == last:
            raise Enough

    StandIn.is_in_driver = True
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_clock(Path(scratch), given.speed) as clock,
        mock.patch("nemo_ext.run.workers.workers_on", partial(simulated_workers, hardware, clock, trainer_gpus)),
        suppress(Enough),
    ):
        training = Training(write_recipe(Path(scratch), replicas, hardware.copies * hardware.slots, given))
        training.listeners.append(listen)
        training.run()
    print(
        f"SIMULATED, steps {wave + 1} to {last}: {given.gpus} GPUs, {trainer_gpus} to train and "
        f"{replicas} replicas of {hardware.gpus}, bound {given.bound}: {describe(lines, wave, last, given.gpus)}"
    )


def describe(lines, before, last, gpus):
    """Returns the figures of the steps after `before`, up to `last`, as text. `lines` has each step's metrics."""
    steps = [lines[step] for step in range(before + 1, last + 1)]
    seconds, cpu, bulk = ((lines[last][name] - lines[before][name]) / len(steps) for name in ("end", "cpu", "bulk"))

    def mean(name):
        return fmean(line[name] for line in steps)

    return (
        f"{mean('performance/trained_tokens') / seconds / gpus:.0f} answer tokens trained a second for each GPU "
        f"({mean('performance/decoded_tokens') / seconds / gpus:.0f} decoded); a step takes {seconds:.1f} s; "
        f"staleness {mean('train/staleness'):.2f}, at most {max(line['train/staleness_max'] for line in steps)}; "
        f"answers of {mean('train/answer_tokens'):.0f} tokens; driver busy {cpu / seconds:.1%} ({cpu:.1f} s), "
        f"reads {bulk / 1e9:.2f} GB of images and routes, "
        f"holds {max(line['memory/driver_gb'] for line in steps):.1f} GB"
    )


def main():
    """Parses the command line and runs the simulation."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=640, help="of the whole cluster")
    parser.add_argument("--replicas", type=int, default=38, help="an even number; the other GPUs train")
    parser.add_argument("--replica-gpus", type=int, default=8, choices=[2, 4, 8])
    parser.add_argument("--bound", type=int, default=8, help="rollout.max_staleness")
    parser.add_argument("--lead", type=float, default=4.4, help="rollout.lead")
    parser.add_argument("--answers", type=int, default=4096, help="in a step")
    parser.add_argument("--speed", type=float, default=1, help="shorten the waits, which magnifies Ray's delays")
    parser.add_argument("--free-refit", action="store_true", help="a change of weights costs the engines nothing")
    given = parser.parse_args()
    if given.bound and (given.replicas % HOSTS or not 0 < given.replicas * given.replica_gpus < given.gpus):
        parser.error("--replicas must be an even number that leaves some GPUs for the trainer")
    quiet_libraries()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    costs = {"refit_seconds": 0, "rebuilds_caches": False} if given.free_refit else {}
    simulate(given, Hardware(given.replica_gpus, **costs))


if __name__ == "__main__":
    main()
