"""What the model's last pipeline stage returns for a packed micro-batch."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ModelOutputs:
    """The model's predictions at the targets (the tokens that carry loss) of one packed micro-batch.

    Each tensor has a row for each target, in the micro-batch's order.
    """

    logprobs: Tensor  # [targets]: of each target's own token
    entropy: Tensor  # [targets]
    top_logprobs: Tensor | None = None  # [targets, top_k]: of the likeliest tokens, if `top_k` was given
    top_ids: Tensor | None = None  # [targets, top_k]: the ids of those tokens
    # [targets, k + 1], if `other_ids` was given: of each of those k ids, and last of all other tokens together.
    other_logprobs: Tensor | None = None
