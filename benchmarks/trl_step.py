"""Runs TRL's `GRPOTrainer` for the comparison in `benchmarks.step`.

TRL is set up with no reference model, no activation recomputation, and one generation batch for each step.
"""

import json
from pathlib import Path

import datasets
import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

from benchmarks.step_timing import WORKLOAD_FILE, Stopwatch
from nemo_ext.demo.rewards import arbitrary
from nemo_ext.system.allocator import keep_freed_memory


def rewards(completions, **_):
    """Scores each of TRL's completions with a hash of its text, which is the reward that nemo-ext also uses."""
    return [arbitrary(completion[0]["content"]) for completion in completions]


def run(folder, settings):
    """Trains with TRL on the workload whose files are in `folder`, and reports each step's times.

    `settings` is a string such as "2,eager,malloc": the sequences in a micro-batch, the experts' implementation, and
    optionally `malloc` to use nemo-ext's malloc options.
    """
    folder, (sequences, experts, *more) = Path(folder), settings.split(",")
    workload = json.loads((folder / WORKLOAD_FILE).read_text())
    if "malloc" in more:
        keep_freed_memory()
    rows = datasets.Dataset.from_json(str(folder / "rows.jsonl"), cache_dir=str(folder / "cache"))
    rows = rows.map(lambda row: {"prompt": [{"role": "user", "content": row["problem"]}], "image": row["images"][0]})
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        beta=0.0,
        router_aux_loss_coef=0.0,
        learning_rate=1e-6,
        num_generations=workload["group_size"],
        max_completion_length=workload["answer_tokens"],
        per_device_train_batch_size=int(sequences),
        gradient_accumulation_steps=workload["prompts"] * workload["group_size"] // int(sequences),
        generation_kwargs={"suppress_tokens": workload["banned_ids"]},
        max_steps=1000,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder / "model", dtype=torch.float32, attn_implementation="sdpa", experts_implementation=experts
    )
    tower = model.model.visual
    for part in (tower.patch_embed, tower.pos_embed, tower.blocks):  # the projectors always train
        part.requires_grad_(workload["trains_tower"])
    trainer = GRPOTrainer(
        model,
        reward_funcs=rewards,
        args=config,
        train_dataset=rows.select_columns(["prompt", "image"]).cast_column("image", datasets.Image()),
        processing_class=transformers.AutoProcessor.from_pretrained(folder / "model"),
    )
    assert all(parameter.requires_grad for parameter in model.parameters()) == workload["trains_tower"]
    trainer.add_callback(Stopwatch(trainer, "_generate"))
    trainer.train()
