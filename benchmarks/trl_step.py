"""Runs TRL's `GRPOTrainer` for the comparison in `benchmarks.step`.

TRL is set up with no reference model, no activation recomputation, and one generation batch for each step.
"""

import resource
import time
from collections import Counter
from pathlib import Path

import datasets
import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

from benchmarks.common import GROUP_SIZE, SHAPES
from benchmarks.step import hand_in
from nemo_ext.demo.rewards import arbitrary
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.system.allocator import keep_freed_memory


class Stopwatch(transformers.TrainerCallback):
    """A TRL callback that times each step, its generation and its update, and reports them through `hand_in`."""

    def __init__(self, trainer):
        self._seconds, self._start = Counter(), time.perf_counter()
        for method in ("_generate", "_prepare_inputs"):
            setattr(trainer, method, self._timed(method, getattr(trainer, method)))

    def _timed(self, name, function):
        """Wraps `function` so that the duration of each call is added to this step's total for `name`."""

        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self._seconds[name] += time.perf_counter() - start
            return result

        return timed

    def on_step_begin(self, *_, **__):
        self._begun = time.perf_counter()

    def on_step_end(self, *_, **__):
        now, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        hand_in(
            now - self._start, self._seconds["_generate"], now - self._begun - self._seconds["_prepare_inputs"], peak
        )
        self._seconds, self._start = Counter(), time.perf_counter()


def rewards(completions, **_):
    """Scores each of TRL's completions with a hash of its text, which is the reward that nemo-ext also uses."""
    return [arbitrary(completion[0]["content"]) for completion in completions]


def run(folder, name, settings):
    """Trains with TRL on the workload `SHAPES[name]`, whose files are in `folder`, and reports each step's times.

    `settings` is a string such as "2,eager,malloc": the sequences in a micro-batch, the experts' implementation, and
    optionally `malloc` to use nemo-ext's malloc options.
    """
    folder, shape, (sequences, experts, *more) = Path(folder), SHAPES[name], settings.split(",")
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
        num_generations=GROUP_SIZE,
        max_completion_length=shape.answer_tokens,
        per_device_train_batch_size=int(sequences),
        gradient_accumulation_steps=shape.prompts * GROUP_SIZE // int(sequences),
        generation_kwargs={"suppress_tokens": list(Pretrained(folder / "model").banned_ids)},
        max_steps=1000,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder / "model", dtype=torch.float32, attn_implementation="sdpa", experts_implementation=experts
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=rewards,
        args=config,
        train_dataset=rows.select_columns(["prompt", "image"]).cast_column("image", datasets.Image()),
        processing_class=transformers.AutoProcessor.from_pretrained(folder / "model"),
    )
    assert all(parameter.requires_grad for parameter in model.parameters())
    trainer.add_callback(Stopwatch(trainer))
    trainer.train()
