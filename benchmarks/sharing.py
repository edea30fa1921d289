"""Times a GRPO update on the CPU with and without prefix sharing, which computes a group's common prompt only once.

Usage: python -m benchmarks.sharing [--hybrid] [SHAPE...]
"""

import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import SHAPES, alternate, random_groups, spread, write_model
from nemo_ext.commands.selftest.one_rank import trainer_in_this_process
from nemo_ext.config.loading import load_recipe
from nemo_ext.system.quiet import quiet_libraries


def main(names, is_hybrid):
    """Prints the speed-up from prefix sharing on each named batch shape, beside the reduction in counted FLOPs."""
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), is_hybrid)
        recipe = load_recipe("tiny-grpo", [f"model.path={folder}", "train.micro_batch_tokens=4096"])
        trainer = trainer_in_this_process(recipe, model)
        counted = {}

        def update(groups, share):
            trainer.planner = replace(trainer.planner, share=share)
            counted[share] = trainer.train(trainer.algorithm.annotate(groups), lr=1e-6)["train/tflop"]

        for name in names:
            groups = random_groups(model, SHAPES[name], SHAPES[name].prompts)
            seconds = alternate({share: partial(update, groups, share) for share in (True, False)}, rounds=3)
            answer = groups[0].trajectories[0]
            gain, ratio = median(seconds[False]) / median(seconds[True]), counted[False] / counted[True]
            print(
                f"{name}: P={len(answer) - answer.target_count} R={answer.target_count}, {len(groups)} groups: "
                f"shared {spread(seconds[True])} s, plain {spread(seconds[False])} s, "
                f"{gain:.2f}x, which is {gain / ratio:.0%} of the {ratio:.2f}x in counted operations",
                flush=True,
            )


if __name__ == "__main__":
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    quiet_libraries()
    main([name for name in sys.argv[1:] if name != "--hybrid"] or SHAPES, "--hybrid" in sys.argv)
