"""Translates NeMo-RL's settings for speculative decoding and for the multi-token prediction (MTP) head."""

from nemo_ext.importers.drafts import (
    ALSO_DRAFTS,
    ALSO_TRAINED,
    DETACHED_HEAD,
    NO_DRAFT_MODEL,
    OWN_OPTIMIZER,
    translate_drafts,
)
from nemo_ext.importers.imported import ImportedRecipe
from nemo_ext.importers.nemo_rl.settings import Settings

_VLLM, _MEGATRON = "policy.generation.vllm_kwargs.speculative_config", "policy.megatron_cfg"


def translate_speculation(theirs: Settings, ours: ImportedRecipe, generates: bool) -> None:
    """Translates how NeMo-RL drafts, and whether it trains the MTP head. The engine must be in the recipe already."""
    if generates and (tokens := theirs.take(f"{_VLLM}.num_speculative_tokens")):
        method = theirs.take(f"{_VLLM}.method", "draft_model")
        if not translate_drafts(ours, method, tokens):
            ours.mechanics.append(f"{_VLLM}.method: {method} ({NO_DRAFT_MODEL})")
    speculation = ours.recipe.get("rollout", {}).get("speculation")
    trains_head = all(theirs.peek(f"{_MEGATRON}.{key}") for key in ("enabled", "mtp_num_layers"))
    if trains_head and speculation != "siblings":
        theirs.drop(f"{_MEGATRON}.mtp_num_layers", f"{_MEGATRON}.mtp_use_repeated_layer")
        if (weight := theirs.take(f"{_MEGATRON}.mtp_loss_scaling_factor")) != 0:
            ours.set(rollout={"speculation": "mtp"})
            ours.mechanics.append(f"{_MEGATRON}.mtp_loss_scaling_factor: {weight} ({OWN_OPTIMIZER})")
            if generates and not speculation:
                ours.mechanics.append(ALSO_DRAFTS)
            if not theirs.take(f"{_MEGATRON}.mtp_detach_heads"):
                ours.mathematics.append(DETACHED_HEAD)
            return
        theirs.drop(f"{_MEGATRON}.mtp_detach_heads")
    if speculation == "mtp":
        ours.mechanics.append(ALSO_TRAINED)
