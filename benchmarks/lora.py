"""Times a LoRA update against a full fine-tuning update on the CPU, both with a frozen vision tower.

Usage: python -m benchmarks.lora [SHAPE...]
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch.distributed as dist
from megatron.core import parallel_state

from benchmarks.common import SHAPES, alternate, random_groups, spread, write_model
from nemo_ext.commands.selftest.one_rank import trainer_in_this_process
from nemo_ext.config.loading import load_recipe
from nemo_ext.system.quiet import quiet_libraries

KINDS = {"full": "model.freeze=[vision,projector]", "LoRA": "model.lora.rank=16"}


def update(trainer, groups):
    """Computes the groups' advantages and trains on them once."""
    trainer.train(trainer.algorithm.annotate(groups), lr=1e-6)


def main(names):
    """Times full and LoRA updates on each named batch shape, and prints the speed-up."""
    with tempfile.TemporaryDirectory() as folder:
        model, seconds = write_model(Path(folder)), {}
        for kind, setting in KINDS.items():
            recipe = load_recipe("tiny-grpo", [f"model.path={folder}", "train.micro_batch_tokens=4096", setting])
            trainer = trainer_in_this_process(recipe, model)
            batches = {name: random_groups(model, SHAPES[name], SHAPES[name].prompts) for name in names}
            seconds[kind] = alternate({name: partial(update, trainer, batches[name]) for name in names}, rounds=3)
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()
    for name in names:
        full, lora = (seconds[kind][name] for kind in KINDS)
        print(f"{name}: full {spread(full)} s, LoRA {spread(lora)} s, {median(full) / median(lora):.2f}x")


if __name__ == "__main__":
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    quiet_libraries()
    main(sys.argv[1:] or SHAPES)
