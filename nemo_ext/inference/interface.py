"""All that an episode knows of generation. Token ids go in and come out."""

import hashlib
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from nemo_ext.core.trajectory import Completion, Trajectory


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, and when they end."""

    max_new_tokens: int
    stop_ids: tuple[int, ...]  # the token that stops an answer is part of it
    banned_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    stop_strings: tuple[str, ...] = ()  # it may end with the token that completes one; the caller looks for them too


@dataclass(frozen=True)
class Seed:
    """Decides a turn's tokens, whichever replica or batch it lands in. Siblings differ only in `index`."""

    value: int
    index: int = 0

    @classmethod
    def of(cls, *coordinates: int | str) -> "Seed":
        """Different coordinates give unrelated seeds."""
        digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()
        return cls(int.from_bytes(digest) >> 1)


@dataclass(eq=False)
class Turn:
    """What the policy said after a prompt. Each change of weights meanwhile began a new part."""

    parts: list[Completion] = field(default_factory=list)
    is_finished: bool = False

    @property
    def token_ids(self) -> np.ndarray:
        """Those of all its parts."""
        return np.concatenate([part.token_ids for part in self.parts])

    @property
    def truncated(self) -> bool:
        """Whether it ended at its limit, without a stop token."""
        return self.parts[-1].truncated


class Inference(Protocol):
    """Routing, changes of weights and the deaths of replicas are all behind this."""

    async def sample(self, prompt: Trajectory, sampling: Sampling, seed: Seed) -> Turn:
        """The policy's next turn. Its log-probs are those of the distribution sampled: after temperature and bans.

        Its routes go on where those of the prompt's earlier turns end.
        """
