"""Measures the time and memory that the driver process needs to pass a full batch of the 30B recipe through Ray.

The batch includes the expert routes of every token. Stand-in actors replace the inference engines and the trainer's
ranks: they only make, or read, arrays of the real sizes.

Usage: python -m benchmarks.driver
"""

import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.config.cluster import Cluster
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.trajectory import Completion, Image, ImageSpan, Trajectory, TrajectoryGroup
from nemo_ext.models.qwen2_vl.positions import mrope_positions
from nemo_ext.packing.planner import Planner
from nemo_ext.rollout.agreement import unify_prompt_routes
from nemo_ext.runtime.actors import ActorTeam, Supervision
from nemo_ext.runtime.handles import results
from nemo_ext.runtime.ray_actor import RayActor
from nemo_ext.runtime.ray_session import private_ray
from nemo_ext.trainer.micro_batch import MicroBatch

LAYERS, TOP_K, DATA_RANKS = 48, 8, 4


class StandIn:
    """A worker that replaces an inference engine or a trainer rank, and only makes or reads full-size arrays."""

    def answer(self, prompts, answers, tokens):
        """Returns `answers` completions for each prompt, each of `tokens` random tokens with dummy expert routes."""

        def completion(prompt):
            routes = np.ones((len(prompt) + tokens - 1, LAYERS, TOP_K), np.uint8)
            return Completion(np.random.randint(0, 150_000, tokens), np.zeros(tokens, np.float32), True, 0, routes)

        return [[completion(prompt) for _ in range(answers)] for prompt in prompts]

    def read(self, batches):
        """Reads the micro-batches' dummy expert routes, which are all ones, and returns the number of tokens."""
        return sum(int(batch.pack.routes[:, 0, 0].sum()) for batch in batches)


def random_prompt(index, length):
    """Returns a prompt of `length` random tokens with one 896 x 896 image, whose key is `index`."""
    image = Image(str(index), np.ones((896, 896, 3), np.uint8), (28, 28))
    return Trajectory(np.random.randint(0, 150_000, length), np.zeros(length, bool), (ImageSpan(4, image),))


def main():
    """Passes a batch from a stand-in engine to stand-in ranks, and prints the driver's times and peak memory."""
    recipe = load_recipe("qwen3-vl-30b-a3b-grpo-geo3k")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as logs, private_ray(Cluster()):
        actors = [RayActor(f"stand-in {index}", Supervision(Path(logs), 600)) for index in range(DATA_RANKS)]
        results([actor.create("benchmarks.driver:StandIn", {}) for actor in actors])
        prompts = [random_prompt(index, recipe.data.max_tokens) for index in range(recipe.algorithm.prompts_per_step)]

        start, groups = time.perf_counter(), []
        for first in range(0, len(prompts), 32):
            some = prompts[first : first + 32]
            (finished,) = results(
                [actors[0].submit(StandIn.answer, some, recipe.algorithm.group_size, recipe.rollout.max_new_tokens)]
            )
            for prompt, answers in zip(some, finished, strict=True):
                groups.append(
                    TrajectoryGroup("", [prompt.extended(each) for each in answers], list(np.random.rand(len(answers))))
                )
                unify_prompt_routes(groups[-1])
        received, tokens = time.perf_counter(), 0
        planner = Planner(
            mrope_positions, recipe.train.micro_batch_tokens, ranks=DATA_RANKS, multiple=recipe.parallel.tensor
        )
        for items in algorithm_for(recipe.algorithm, recipe.rollout.max_new_tokens).annotate(groups):
            shares = planner.plan([item.trajectory for item in items], [item.group for item in items])
            batches = [[MicroBatch.of(pack, items) for pack in packs] for packs in shares]
            tokens += sum(ActorTeam(actors).scatter(StandIn.read, batches, range(DATA_RANKS)))
        print(
            f"{len(groups)} groups of {recipe.algorithm.group_size} x {len(groups[0].trajectories[0])} tokens, "
            f"{tokens:,} computed: from the engines {received - start:.1f} s, "
            f"packed and to the ranks {time.perf_counter() - received:.1f} s, "
            f"driver's peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"
        )


if __name__ == "__main__":
    main()
