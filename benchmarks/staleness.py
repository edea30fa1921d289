"""Steps to an accuracy of 0.9, with and without staleness: python -m benchmarks.staleness RECIPE [SEED...]"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from nemo_ext.config.loading import load_recipe
from nemo_ext.quiet import quiet_libraries
from nemo_ext.run.demo_assets import with_demo_assets
from nemo_ext.run.train import Training

GOAL = 0.9


class Reached(Exception):
    """Ends the run."""


def steps_to_goal(arguments, seed, bound, folder):
    """As text, with the mean staleness on the way."""
    overrides = f"run.seed={seed} run.dir={folder / str(bound)} validation.every={arguments.every} checkpoint.every=0"
    overrides += f" rollout.placement=separate rollout.max_staleness={bound} {arguments.both}"
    if bound:
        overrides += f" {arguments.stale}"
    training, ages = Training(with_demo_assets(load_recipe(arguments.recipe, overrides.split()), folder)), []

    def listen(step, metrics):
        if step:
            ages.append(metrics["train/staleness"])
        if metrics.get("validation/accuracy", 0) >= GOAL:
            raise Reached

    training.listeners.append(listen)
    with suppress(Reached):
        training.run()
        return f"never, in {len(ages)} steps at a mean staleness of {fmean(ages):.1f}"
    return f"{len(ages)} steps at a mean staleness of {fmean(ages):.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--every", type=int, default=2, help="steps between validations")
    parser.add_argument("--both", default="", help="overrides for both runs")
    parser.add_argument("--stale", default="", help="overrides for the stale run alone")
    parser.add_argument("--bounds", nargs="+", type=int, default=[0, 4])
    arguments = parser.parse_args()
    quiet_libraries()
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            outcomes = [steps_to_goal(arguments, seed, bound, Path(scratch)) for bound in arguments.bounds]
        print(f"RESULT {arguments.recipe}, seed {seed}: {'; '.join(outcomes)}", flush=True)
