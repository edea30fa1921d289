"""Translates NeMo-RL's optimizer and learning-rate schedule.

A NeMo-RL recipe has these for both its Megatron and its DTensor back end. Only those of the enabled one count.
"""

from typing import Any

from nemo_ext.importers.imported import ImportedRecipe
from nemo_ext.importers.nemo_rl.model import MEGATRON, backend_of
from nemo_ext.importers.nemo_rl.settings import Settings

_ADAMW = ("adam", "torch.optim.AdamW", "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam")


def translate_optimizer(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates NeMo-RL's optimizer, gradient clipping and schedule into the recipe's `train` section."""
    ours.set(train={"max_grad_norm": theirs.take("policy.max_grad_norm", 0)})
    if backend_of(theirs, "policy") == MEGATRON:
        theirs.drop("policy.optimizer*", "policy.scheduler*")
        kind = theirs.take(f"{MEGATRON}.optimizer.optimizer")
        _megatron(theirs, ours)
    else:
        kind = theirs.take("policy.optimizer.name")
        _dtensor(theirs, ours)
    if kind not in _ADAMW:
        ours.needs_attention.append(f"the optimizer {kind} becomes AdamW, for which the learning rate may not suit")


def _megatron(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates the optimizer and the schedule of the Megatron back end."""

    def adam(key: str, default: Any = None) -> Any:
        return theirs.take(f"{MEGATRON}.optimizer.{key}", default)

    def schedule(key: str, default: Any = None) -> Any:
        return theirs.take(f"{MEGATRON}.scheduler.{key}", default)

    lr = float(adam("lr"))
    values = {"lr": lr, "betas": [adam("adam_beta1", 0.9), adam("adam_beta2", 0.999)], "eps": adam("adam_eps")}
    values |= {"weight_decay": adam("weight_decay"), "max_grad_norm": adam("clip_grad")}
    fraction = adam("optimizer_offload_fraction")
    if adam("optimizer_cpu_offload"):
        values["optimizer_offload"] = fraction
    if theirs.peek(f"{MEGATRON}.scheduler.weight_decay_incr_style") == "constant":
        values["weight_decay"] = schedule("end_weight_decay", values["weight_decay"])
        theirs.drop(f"{MEGATRON}.scheduler.*weight_decay*")
    warmup, first_lr = schedule("lr_warmup_iters"), float(schedule("lr_warmup_init", 0))
    if warmup and lr:
        values |= {"warmup_steps": warmup, "warmup_start": first_lr / lr}
    style, least, steps = schedule("lr_decay_style", "linear"), float(adam("min_lr", 0)), schedule("lr_decay_iters")
    if style in ("linear", "cosine"):
        values |= {"decay": style, "final_lr_fraction": least / lr}
        ours.mathematics.append(f"the {style} decay ends on the last step, not after lr_decay_iters: {steps}")
    elif style != "constant":
        ours.needs_attention.append(f"lr_decay_style: {style} becomes constant; see train.decay")
    ours.set(train=values)


def _dtensor(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates the optimizer of the DTensor back end, and its list of PyTorch schedulers."""
    values = {key: theirs.take(f"policy.optimizer.kwargs.{key}") for key in ("lr", "betas", "eps", "weight_decay")}
    stages = theirs.take("policy.scheduler", [])
    for number, stage in enumerate(stages if isinstance(stages, list) else [stages]):
        name, options = stage.get("name", "").rpartition(".")[2], stage.get("kwargs", {})
        if name == "LinearLR" and options.get("end_factor", 1) == 1 and number == 0:
            steps = options.get("total_iters", 5)
            values |= {"warmup_steps": steps, "warmup_start": options.get("start_factor", 1 / 3)}
        elif "milestones" in stage and stage["milestones"][:1] not in ([], [values.get("warmup_steps")]):
            ours.mathematics.append(f"policy.scheduler: the milestones {stage['milestones']} are not carried over")
        elif name and not (name == "ConstantLR" and options.get("factor") == 1):
            ours.needs_attention.append(f"policy.scheduler: {name} {options} is not carried over; see train.decay")
    if values["weight_decay"] != 0:
        ours.mathematics.append("weight decay spares norms and biases here")
    ours.set(train=values)
