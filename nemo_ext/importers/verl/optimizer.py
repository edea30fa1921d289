"""Translates verl's optimizer settings and learning-rate schedule."""

from nemo_ext.importers.imported import ImportedRecipe
from nemo_ext.importers.verl.settings import Settings

_OVERRIDDEN = "optim.override_optimizer_config"


def translate_optimizer(theirs: Settings, ours: ImportedRecipe, steps: int | None) -> None:
    """Translates verl's optimizer settings and learning-rate schedule into the recipe's `train` section.

    `steps` is the run's number of steps, or None if that is not known. It is needed where verl gives the warm-up as a
    fraction of the run.
    """
    lr = theirs.take("optim.lr", float)
    ours.set(
        train={
            "lr": lr,
            "betas": theirs.take("optim.betas", list),
            "eps": theirs.take("optim.eps", float),
            "weight_decay": theirs.take("optim.weight_decay", float),
            "max_grad_norm": theirs.take("optim.clip_grad", float),
        }
    )
    if str(theirs.peek("optim.optimizer", "adam")).lower() in ("adam", "adamw"):
        theirs.translated("optim.optimizer")
    else:
        theirs.needs_attention("optim.optimizer", "it becomes AdamW, for which the learning rate may not suit")
    if theirs.engine == "fsdp" and ours.recipe["train"].get("weight_decay"):
        ours.mathematics.append("weight decay spares norms and biases here")
    if theirs.take(f"{_OVERRIDDEN}.optimizer_cpu_offload", bool):
        ours.set(train={"optimizer_offload": theirs.take(f"{_OVERRIDDEN}.optimizer_offload_fraction", float, 1.0)})
    _warmup(theirs, ours, steps, lr)
    _decay(theirs, ours, lr)


def _warmup(theirs: Settings, ours: ImportedRecipe, steps: int | None, lr: float) -> None:
    """Translates the learning-rate warm-up, which verl gives in steps or as a fraction of the run's `steps`."""
    warmup, name = theirs.take("optim.lr_warmup_steps", int, -1), "optim.lr_warmup_steps_ratio"
    if warmup > 0:
        theirs.irrelevant(name, "lr_warmup_steps overrules it")
    elif steps or not theirs.peek(name):
        warmup = int(theirs.take(name, float, 0) * (steps or 0))
    else:
        theirs.needs_attention(name, "the run's length is not known without its data, so set train.warmup_steps")
    if warmup > 0:
        first_lr = theirs.take("optim.lr_warmup_init", float, 0.0)
        ours.set(train={"warmup_steps": warmup, "warmup_start": first_lr and first_lr / lr})
    theirs.irrelevant("optim.lr_warmup_init", "there is no warm-up")


def _decay(theirs: Settings, ours: ImportedRecipe, lr: float) -> None:
    """Translates verl's learning-rate decay and its minimum, whose keys depend on the back end, such as FSDP."""
    is_megatron = theirs.engine in ("megatron", "mlite")
    name = "optim.lr_decay_style" if is_megatron else "optim.lr_scheduler_type"
    style = theirs.peek(name, "cosine" if theirs.engine == "veomni" else "constant")
    floor = {"fsdp": "optim.min_lr_ratio", "veomni": "optim.lr_min"}.get(theirs.engine, "optim.min_lr")
    if style in ("linear", "cosine"):
        least = theirs.take(floor, float, 0.0)
        ours.set(train={"decay": style, "final_lr_fraction": least if theirs.engine == "fsdp" else least / lr})
        theirs.differs("optim.lr_decay_steps", "the decay ends on the last step")
    elif style == "constant":
        for unused in (floor, "optim.lr_decay_steps"):
            theirs.irrelevant(unused, "the rate is constant")
    else:
        theirs.differs(name, "the rate is constant here; see train.decay")
    theirs.translated(name)
