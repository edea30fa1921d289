"""Decides how many of a sequence's draft tokens to accept.

The policy samples a token at each drafted position, just as it would without drafts: the random numbers depend only
on the request's seed and the position. A draft is accepted if it is that very token. Drafts therefore decide how many
tokens an iteration yields, and never which. The usual rejection sampling keeps only the distribution, so an answer
would change with the drafts, and through them with the timing of its siblings.
"""

import torch
from torch import Tensor


def accept_matching_drafts(sampled: Tensor, inputs: Tensor, starts: Tensor, most_drafts: int) -> tuple[Tensor, Tensor]:
    """Returns each sequence's new tokens, padded to `most_drafts + 1` columns, and how many of them count.

    `inputs` has each sequence's last token followed by its drafts, and `sampled` the token that the policy sampled
    after each of those. Sequence `i` has the rows from `starts[i]` to `starts[i + 1]`. Its new tokens end with the
    first that differs from its draft, since later ones were sampled after a wrong token.
    """
    rows = starts[:-1, None] + torch.arange(most_drafts + 1, device=starts.device)
    is_own_row = rows < starts[1:, None]
    rows = rows.clamp(max=len(sampled) - 1)
    tokens = sampled[rows]
    is_right = (tokens[:, :-1] == inputs[rows[:, 1:]]) & is_own_row[:, 1:]
    return tokens, 1 + is_right.cumprod(1).sum(1, dtype=torch.int32)
