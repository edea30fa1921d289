"""Times a DPO step of nemo-ext and of TRL on the CPU, on preference pairs whose prompts are mostly image tokens.

Usage: python -m benchmarks.dpo
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

import datasets
import numpy as np
import torch
import transformers

from benchmarks.common import SHAPES, alternate, random_problem, spread, write_model
from nemo_ext.commands.selftest.one_rank import trainer_in_this_process
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.run.setup import open_data
from nemo_ext.system.quiet import quiet_libraries

PAIRS = 16


def trl_trainer(model, reference, rows, scratch, **settings):
    """Returns a TRL `DPOTrainer` that runs on the CPU in fp32, for the policy and the reference model in two folders.

    `rows` are preference pairs with images, in TRL's conversational format. `settings` are passed to `DPOConfig`.
    """
    import trl

    load = transformers.AutoModelForImageTextToText.from_pretrained
    config = trl.DPOConfig(
        output_dir=str(scratch),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        max_length=None,
        router_aux_loss_coef=0.0,  # otherwise TRL adds a load-balancing loss, which is not part of DPO
        **settings,
    )
    return trl.DPOTrainer(
        load(model, dtype=torch.float32),
        load(reference, dtype=torch.float32),
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoProcessor.from_pretrained(model),
    )


def pair(question, chosen, rejected, pictures):
    """Returns one preference pair with its images, as a dataset row in TRL's conversational format."""

    def turn(role, text, images=0):
        return [{"role": role, "content": [{"type": "image"}] * images + [{"type": "text", "text": text}]}]

    turns = {"chosen": turn("assistant", chosen), "rejected": turn("assistant", rejected)}
    return {"prompt": turn("user", question, len(pictures)), **turns, "images": pictures}


def main(folder, sizes):
    """Times nemo-ext's DPO step, and TRL's at each micro-batch size in `sizes`, and prints the speed-up."""
    model, shape, random = write_model(folder / "model"), SHAPES["image-heavy"], np.random.default_rng(0)
    rows = []
    for _ in range(PAIRS):
        picture, question = random_problem(shape, random)
        answers = ("".join(f"<{i}>" for i in random.integers(0, 7000, shape.answer_tokens)) for _ in range(2))
        rows.append(pair(question, *answers, [picture]))
    datasets.Dataset.from_list(rows).to_parquet(folder / "pairs.parquet")

    contenders = {}
    for size in sizes:
        theirs = trl_trainer(model.folder, model.folder, rows, folder / "trl")
        optimizer = torch.optim.AdamW(theirs.model.parameters(), lr=1e-6, fused=True)

        def step(theirs=theirs, optimizer=optimizer, size=size):
            theirs.model.train().zero_grad()
            for first in range(0, PAIRS, size):
                batch = theirs.data_collator([theirs.train_dataset[index] for index in range(first, first + size)])
                (theirs.compute_loss(theirs.model, batch) * size / PAIRS).backward()
            torch.nn.utils.clip_grad_norm_(theirs.model.parameters(), 1)
            optimizer.step()

        contenders[f"TRL, {size} pairs at a time"] = step

    recipe = load_recipe(
        "tiny-dpo", [f"model.path={model.folder}", "algorithm.dpo_sft_coef=0", "train.micro_batch_tokens=1500"]
    )
    ours, dataset = trainer_in_this_process(recipe, model), open_data(str(folder / "pairs.parquet"), recipe, model)

    def our_step():
        groups = [TrajectoryGroup("", dataset.usable(index).trajectories) for index in range(PAIRS)]
        ours.train(ours.algorithm.annotate(groups), lr=1e-6)

    seconds = alternate(contenders | {"ours": our_step}, rounds=2)
    for name, values in seconds.items():
        print(f"{name}: {spread(values)} s")
    print(f"{min(median(seconds[name]) for name in contenders) / median(seconds['ours']):.2f}x TRL's best")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4, 8], help="pairs in one of TRL's micro-batches")
    sizes = parser.parse_args().sizes
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    quiet_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sizes)
