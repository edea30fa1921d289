"""Translates verl's settings for speculative decoding and for the multi-token prediction (MTP) head."""

from nemo_ext.importers.drafts import (
    ALSO_DRAFTS,
    ALSO_TRAINED,
    DETACHED_HEAD,
    NO_DRAFT_MODEL,
    OWN_OPTIMIZER,
    translate_drafts,
)
from nemo_ext.importers.imported import ImportedRecipe
from nemo_ext.importers.verl.settings import Settings

_MTP, _VLLM = "model.mtp", "rollout.engine_kwargs.vllm.speculative_config"


def translate_speculation(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates how verl drafts, and whether it trains the MTP head. The engine must be in the recipe already."""
    has_head = theirs.peek(f"{_MTP}.enable")
    if has_head and not theirs.is_sft and theirs.take(f"{_MTP}.enable_rollout", bool):
        if theirs.peek("rollout.name") == "sglang":
            translate_drafts(ours, "mtp", theirs.take(f"{_MTP}.speculative_num_steps", int, 3))
        else:
            _drafts(theirs, ours, _MTP)
    elif theirs.peek(f"{_VLLM}.method"):
        _drafts(theirs, ours, _VLLM)
    if has_head:
        _head(theirs, ours)
    theirs.irrelevant(f"{_VLLM}.*", "vLLM is set up here")


def _drafts(theirs: Settings, ours: ImportedRecipe, section: str) -> None:
    """Translates the method of drafting and the number of draft tokens that are given under the key `section`."""
    method, tokens = f"{section}.method", f"{section}.num_speculative_tokens"
    if not translate_drafts(ours, str(theirs.peek(method, "mtp")), theirs.take(tokens, int, 1)):
        theirs.irrelevant(method, NO_DRAFT_MODEL)
    theirs.translated(method)


def _head(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates the training of the MTP head, which here goes together with drafting from it."""
    theirs.translated(f"{_MTP}.enable")
    speculation = ours.recipe.get("rollout", {}).get("speculation")
    if not theirs.peek(f"{_MTP}.enable_train"):
        if speculation == "mtp":
            ours.mechanics.append(ALSO_TRAINED)
    elif speculation == "siblings":
        theirs.differs(f"{_MTP}.enable_train", "the head is trained only with rollout.speculation: mtp")
    else:
        theirs.translated(f"{_MTP}.enable_train")
        if not (speculation or theirs.is_sft):
            ours.mechanics.append(ALSO_DRAFTS)
        ours.set(rollout={"speculation": "mtp"})
        if not theirs.take(f"{_MTP}.detach_encoder", bool):
            ours.mathematics.append(DETACHED_HEAD)
        theirs.irrelevant(f"{_MTP}.mtp_loss_scaling_factor", OWN_OPTIMIZER)
    for key in ("enable_*", "detach_encoder", "mtp_loss_scaling_factor", "method", "*speculative_*"):
        theirs.irrelevant(f"{_MTP}.{key}", "it changes nothing here")
