"""Times an update with GRPO and GSPO written as user-defined functions, against the built-in versions.

Usage: python -m benchmarks.own_loss
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from statistics import quantiles

from benchmarks.common import SHAPES, alternate, random_groups, spread, write_model
from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.commands.selftest.one_rank import trainer_in_this_process
from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.config.loading import load_recipe
from nemo_ext.system.quiet import quiet_libraries

FILE = Path(__file__).parents[1] / "tests/support/own_algorithms.py"
ROUNDS = 25


def main(folder):
    """Writes a model to `folder`, times user-defined and built-in GRPO and GSPO on it, and prints the ratios."""
    model = write_model(folder)
    recipe = load_recipe("tiny-grpo", [f"model.path={folder}", "train.micro_batch_tokens=1200"])
    trainer = trainer_in_this_process(recipe, model)

    def update(settings):
        # One process can hold only one model, so the same trainer is reused and its algorithm is replaced.
        trainer.algorithm = trainer.ranks._rank.algorithm = algorithm_for(settings, 32)
        trainer.train(trainer.algorithm.annotate(random_groups(model, SHAPES["image-heavy"], 2)), lr=0)

    for name in ("grpo", "gspo"):
        own = AlgorithmSettings(name=name, loss=f"{FILE}:{name}", advantage=f"{FILE}:standardised")
        contenders = {"built in": partial(update, AlgorithmSettings(name=name)), "own": partial(update, own)}
        seconds = alternate(contenders, ROUNDS)
        # The machine's speed drifts by more than the two versions differ, so times are compared within each round.
        ratios = [ours / built_in for ours, built_in in zip(seconds["own"], seconds["built in"], strict=True)]
        lower, middle, upper = quantiles(ratios, n=4)
        print(f"{name}: built in {spread(seconds['built in'])} s, own {spread(seconds['own'])} s")
        print(f"{name}: {middle:.3f} times as long (quartiles {lower:.3f} and {upper:.3f})")


if __name__ == "__main__":
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    quiet_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
