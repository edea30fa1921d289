"""Drafts an answer's next tokens from the answers to the same prompt, its own beginning included.

For each answer, a hash table records which token last followed each short n-gram. To draft a token, the sequence's last
n-grams are looked up for every answer of its group, and the tokens found there vote. A longer n-gram has more votes.

The table has a fixed size, and a new entry overwrites whatever is in its slot. So finished answers stay available with
no bookkeeping, until newer tokens displace them. A lost or mistaken entry only costs a rejected draft.

Every operation is on the whole batch and on the device, so the host never waits. The results are deterministic, because
the ranks of a tensor-parallel replica each keep a table and must feed the model the same drafts.
"""

import torch
from torch import Tensor

_VOTES = {1: 1, 2: 3, 3: 6, 5: 12, 8: 24}  # the lengths of the n-grams that are recorded, and the votes of each
_LONGEST = max(_VOTES)
_VOTERS = 8  # in a larger group, several answers share their entries
_MAX_SLOT_BITS = 25  # 128 MiB, which holds the last 6 million tokens or so


class SiblingDrafter:
    """The table of the n-grams in one engine's recent answers, and the drafts that follow from it."""

    def __init__(self, vocab: int, tokens: int, most_drafts: int, device: torch.device) -> None:
        """Makes an empty table. `tokens` is the most that the engine's running sequences can hold together."""
        self._vocab = vocab
        self._slot_bits = min((4 * tokens * len(_VOTES)).bit_length(), _MAX_SLOT_BITS)
        # An entry is `tag * vocab + token`. The tag is more bits of the hash, which tell n-grams in one slot apart.
        self._tag_bits = 31 - vocab.bit_length()
        self._table = torch.zeros(2**self._slot_bits, dtype=torch.int32, device=device)
        # Multiply-shift hashing: the top bits of a sum of products with random 64-bit factors.
        seeded = torch.Generator().manual_seed(0)
        factors = torch.randint(-(2**63), 2**63 - 1, (_LONGEST + _VOTERS + 1,), generator=seeded, device="cpu")
        self._token_factors, self._voter_terms, self._group_factor = factors.to(device).split([_LONGEST, _VOTERS, 1])
        self._lengths = torch.tensor(list(_VOTES), device=device) - 1
        self._votes = torch.tensor(list(_VOTES.values()), device=device).repeat_interleave(_VOTERS)
        self._distances = torch.arange(1, _LONGEST + most_drafts + 2, device=device)

    def last_tokens(self, token_ids: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
        """Returns the ends of some sequences, newest token first, as `record` and `draft` take them.

        Sequence `i` is the first `lengths[i]` tokens of `token_ids[rows[i]]`.
        """
        return token_ids[rows[:, None], (lengths[:, None] - self._distances).clamp(min=0)].long()

    def record(self, last_tokens: Tensor, groups: Tensor, answers: Tensor) -> None:
        """Enters the tokens that each sequence has gained in one iteration. Call it after every iteration.

        `groups` identifies each sequence's group, and `answers` numbers the sequences of a group consecutively. As many
        tokens are entered as an iteration can yield, since to enter one again does no harm.
        """
        windows = last_tokens.unfold(1, _LONGEST + 1, 1)  # [sequences, new tokens, a token and those before it]
        voters = self._voter_terms[answers % _VOTERS]
        slots, tags = self._locate(self._hashes(windows[..., 1:], groups[:, None]) + voters[:, None, None])
        slots, entries = slots.flatten(), (tags * self._vocab + windows[..., :1]).flatten().int()
        # Of several plain writes to one slot, any could win on a GPU.
        self._table.scatter_reduce_(0, slots, entries, "amax", include_self=False)

    def draft(self, last_tokens: Tensor, groups: Tensor, drafts: Tensor) -> None:
        """Fills `drafts`, of shape [sequences, draft tokens], with the likeliest continuation of each sequence.

        Where no n-gram is known, the draft is an arbitrary token of the vocabulary.
        """
        context = last_tokens[:, :_LONGEST]
        for column in drafts.unbind(1):
            slots, tags = self._locate((self._hashes(context, groups)[..., None] + self._voter_terms).flatten(1))
            entries = self._table[slots]
            tokens, votes = entries % self._vocab, self._votes * (entries // self._vocab == tags)
            totals = ((tokens[:, :, None] == tokens[:, None, :]) * votes[:, None, :]).sum(2)
            column.copy_((totals * self._vocab + tokens).amax(1) % self._vocab)
            context = torch.cat([column[:, None], context[:, :-1]], 1)

    def _hashes(self, contexts: Tensor, groups: Tensor) -> Tensor:
        """Hashes the group with each n-gram that a context ends with. A context has its newest token first."""
        of_every_length = ((contexts + 1) * self._token_factors).cumsum(-1)
        return of_every_length[..., self._lengths] + groups[..., None] * self._group_factor

    def _locate(self, hashes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the slot of the table that each hash belongs in, and its tag."""
        top = hashes >> (64 - self._slot_bits - self._tag_bits)
        return (top >> self._tag_bits) & (2**self._slot_bits - 1), top & (2**self._tag_bits - 1)
