"""Translates a method of speculative decoding, as vLLM names it, for the importers of both verl and NeMo-RL."""

from nemo_ext.config.rollout import MOST_DRAFT_TOKENS, Rollout
from nemo_ext.importers.imported import ImportedRecipe

# Lines for the report.
ALSO_DRAFTS = "a multi-token prediction head that is trained also drafts here"
ALSO_TRAINED = "a multi-token prediction head that drafts is also trained here, which leaves the policy as it is"
NO_DRAFT_MODEL = "there is no separate draft model here; see docs/speculation.md"
DETACHED_HEAD = "the loss of the multi-token prediction head never reaches the policy here"
OWN_OPTIMIZER = "the head has an optimizer of its own"


def translate_drafts(ours: ImportedRecipe, method: str, tokens: int) -> bool:
    """Turns on the nearest kind of drafts to vLLM's `method`, and returns False if there is none.

    The engine's other settings must be in the recipe already.
    """
    if method.endswith("mtp"):  # older releases of vLLM have a name for each family, such as qwen3_next_mtp
        ours.set(rollout={"speculation": "mtp"})
    elif method in ("ngram", "ngram_gpu", "suffix"):
        ours.set(rollout={"speculation": "siblings"})
        ours.mechanics.append(f"{method} drafts become drafts from the answers to the same prompt")
    else:
        return False
    if tokens > MOST_DRAFT_TOKENS:
        ours.mechanics.append(f"{tokens} draft tokens become {MOST_DRAFT_TOKENS}, the most that there can be")
    rollout = ours.recipe["rollout"]
    rollout["draft_tokens"] = min(tokens, MOST_DRAFT_TOKENS)
    if rollout.get("data_parallel", 1) > 1:  # vLLM must then give the fullest batch all of its drafts
        sequences = rollout.get("max_sequences", Rollout.model_fields["max_sequences"].default)
        rollout["draft_budget"] = sequences * (1 + rollout["draft_tokens"])
    return True
