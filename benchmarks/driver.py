"""Measures the time and memory that the driver process needs to pass a full batch of the 30B recipe through Ray.

The batch includes an image for every prompt and the expert routes of every token. Stand-in actors replace the media
workers, the inference engines and the trainer's ranks: they only make, or read, arrays of the real sizes.

Usage: python -m benchmarks.driver [--groups N]
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.simulated_bulk import IMAGE_SIDE, LAYERS, TOP_K
from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.config.cluster import Cluster
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.trajectory import Completion, Image, ImageSpan, Trajectory, TrajectoryGroup
from nemo_ext.data.media import DecodedMedia
from nemo_ext.inference.engine import Output, Progress
from nemo_ext.models.qwen2_vl.positions import mrope_positions
from nemo_ext.packing.planner import Planner
from nemo_ext.rollout.agreement import unify_routes
from nemo_ext.runtime.actors import ActorTeam, Supervision
from nemo_ext.runtime.handles import results, returns_bulk
from nemo_ext.runtime.ray_actor import RayActor
from nemo_ext.runtime.ray_session import private_ray
from nemo_ext.trainer.micro_batch import deferred_micro_batches

DATA_RANKS = 2


class StandIn:
    """A worker that replaces a media worker, an engine or a trainer rank, and only makes or reads full-size arrays."""

    @returns_bulk(parts=1)
    def decode(self, key):
        """Returns an image of 784 tokens."""
        return DecodedMedia(Image(key, np.ones((IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8), (28, 28)))

    @returns_bulk(parts=1)
    def answer(self, prompt, answers, tokens):
        """Reports `answers` completions of a prompt, each of `tokens` random tokens with dummy expert routes."""

        def completion():
            routes = np.ones((len(prompt) + tokens - 1, LAYERS, TOP_K), np.uint8)
            return Completion(np.random.randint(0, 150_000, tokens), np.zeros(tokens, np.float32), True, 0, routes)

        return Progress([Output(request, completion(), True) for request in range(answers)])

    def read(self, batches):
        """Fetches the micro-batches' images and expert routes, and returns their size in bytes."""
        packs = [batch.pack for batch in batches]
        pixels = sum(image.pixels.nbytes for pack in packs for image in pack.images)
        return pixels + sum(np.asarray(pack.routes).nbytes for pack in packs if pack.routes is not None)


def sampled_group(actor, recipe, index):
    """Returns a group of answers, to a prompt of random tokens with one image, as the driver would collect it."""
    (decoded,), length = results([actor.submit(StandIn.decode, str(index))]), recipe.data.max_tokens
    prompt = Trajectory(np.random.randint(0, 150_000, length), np.zeros(length, bool), (ImageSpan(4, decoded.image),))
    answers, tokens = recipe.algorithm.group_size, recipe.rollout.max_new_tokens
    (progress,) = results([actor.submit(StandIn.answer, prompt, answers, tokens)])
    trajectories = [prompt.extended(output.completion) for output in progress.outputs]
    return TrajectoryGroup("", trajectories, list(np.random.rand(answers)))


def main():
    """Passes a batch from stand-in engines to stand-in ranks, and prints the driver's CPU time and peak memory."""
    recipe = load_recipe("qwen3-vl-30b-a3b-grpo-geo3k")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=recipe.algorithm.prompts_per_step)
    count = parser.parse_args().groups
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as logs, private_ray(Cluster()):
        actors = [RayActor(f"stand-in {index}", Supervision(Path(logs), 600)) for index in range(DATA_RANKS)]
        results([actor.create("benchmarks.driver:StandIn", {}) for actor in actors])

        start = time.process_time()
        groups = [sampled_group(actors[0], recipe, index) for index in range(count)]
        unify_routes(groups)
        received, tokens, bulk = time.process_time(), 0, 0
        planner = Planner(
            mrope_positions, recipe.train.micro_batch_tokens, ranks=DATA_RANKS, multiple=recipe.parallel.tensor
        )
        for items in algorithm_for(recipe.algorithm, recipe.rollout.max_new_tokens).annotate(groups):
            shares = planner.assign([item.trajectory for item in items], [item.group for item in items])
            batches = [actors[0].share(deferred_micro_batches(packs, items)) for packs in shares]
            tokens += sum(pack.length for packs in shares for pack in packs)
            bulk += sum(ActorTeam(actors).scatter(StandIn.read, batches, range(DATA_RANKS)))
        print(
            f"{len(groups)} groups of {recipe.algorithm.group_size} x {len(groups[0].trajectories[0])} tokens, "
            f"{tokens:,} computed, with {bulk / 1e9:.1f} GB of images and routes. The driver's CPU time: "
            f"from the engines {received - start:.1f} s, "
            f"packed and to the ranks {time.process_time() - received:.1f} s; "
            f"its peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"
        )


if __name__ == "__main__":
    main()
