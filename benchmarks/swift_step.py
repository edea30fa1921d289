"""Runs ms-swift's GRPO for the comparison in `benchmarks.step`, in ms-swift's own environment.

ms-swift is set up with no reference model, no activation recomputation, and one generation batch for each step.
"""

import json
from pathlib import Path

from swift.arguments import RLHFArguments
from swift.pipelines.train.rlhf import SwiftRLHF
from swift.rewards import ORM, orms
from swift.template.templates.qwen import Qwen2VLTemplate

from benchmarks.step_timing import WORKLOAD_FILE, Stopwatch
from nemo_ext.demo.rewards import arbitrary
from nemo_ext.system.allocator import keep_freed_memory


class Arbitrary(ORM):
    """A reward that is a hash of the answer's text, which is the reward that nemo-ext also uses."""

    def __call__(self, completions, **_):
        return [arbitrary(completion) for completion in completions]


class Timed(SwiftRLHF):
    """ms-swift's training program, with the workload's banned tokens and a `Stopwatch`."""

    def __init__(self, arguments, workload):
        super().__init__(arguments)
        self._workload = workload

    def train(self, trainer):
        assert trainer.model.model.visual.patch_embed.proj.weight.requires_grad == self._workload["trains_tower"]
        trainer.model.generation_config.suppress_tokens = self._workload["banned_ids"]
        trainer.add_callback(Stopwatch(trainer, "_generate_completions"))
        return super().train(trainer)


def run(folder, settings):
    """Trains with ms-swift on the workload whose files are in `folder`, and reports each step's times.

    `settings` is a string such as "2,eager,malloc": the sequences in a micro-batch, the experts' implementation, and
    optionally `malloc` to use nemo-ext's malloc options.
    """
    folder, (sequences, experts, *more) = Path(folder), settings.split(",")
    workload = json.loads((folder / WORKLOAD_FILE).read_text())
    if "malloc" in more:
        keep_freed_memory()
    # The template has the released models' token ids written into it.
    config = json.loads((folder / "model/config.json").read_text())
    Qwen2VLTemplate.image_token_id, Qwen2VLTemplate.video_token_id = config["image_token_id"], config["video_token_id"]

    orms["arbitrary"] = Arbitrary
    arguments = RLHFArguments(
        rlhf_type="grpo",
        model=str(folder / "model"),
        model_type="qwen3_vl_moe",
        template="qwen3_vl",
        dataset=[str(folder / "rows.jsonl")],
        columns={"problem": "query"},
        output_dir=str(folder / f"swift-{settings}"),
        use_cpu=True,
        torch_dtype="float32",
        bf16=False,
        fp16=False,
        attn_impl="sdpa",
        experts_impl=experts,
        tuner_type="full",
        freeze_vit=not workload["trains_tower"],
        freeze_aligner=False,
        gradient_checkpointing=False,
        vit_gradient_checkpointing=False,
        beta=0.0,
        learning_rate=1e-6,
        reward_funcs=["arbitrary"],
        temperature=1.0,
        top_k=-1,
        top_p=1.0,
        num_generations=workload["group_size"],
        max_completion_length=workload["answer_tokens"],
        max_length=8192,
        per_device_train_batch_size=int(sequences),
        gradient_accumulation_steps=workload["prompts"] * workload["group_size"] // int(sequences),
        dataloader_num_workers=0,
        max_steps=1000,
        save_strategy="no",
        logging_strategy="no",
        report_to=["none"],
        disable_tqdm=True,
        check_model=False,
    )
    Timed(arguments, workload).main()
