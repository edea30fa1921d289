"""What a generation engine must do. Token ids go in and come out; an engine never sees text."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from nemo_ext.trajectory import Completion, Trajectory


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: tuple[int, ...]  # the token that stops an answer is part of it
    banned_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Trajectory
    answers: int
    seed: int
    sampling: Sampling
    group: int = 0  # requests of one group go to one replica, which has their history cached


type Later = set[Future[Request | None]]  # next turns that wait for a tool; None if the episode has ended


def derive_seed(*coordinates: int | str) -> int:
    """A request gets the same seed whichever replica or batch it lands in."""
    return int.from_bytes(hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()) >> 1


class Engine(Protocol):
    def advance(self, requests: list[Request]) -> dict[int, list[Completion]]:
        """Queue the requests, work for a while, and return the finished ones by id.

        Log-probs are those of the distribution that was sampled: after temperature and bans.
        """

    # A refit follows vLLM's weight transfer protocol: start, any number of updates, finish.
    def start_weight_update(self) -> None: ...

    def update_weights(self, update_info: dict[str, Any]) -> None: ...

    def finish_weight_update(self) -> None: ...

    def commit(self, version: int, checksums: list[int]) -> None:
        """Check what arrived against what was sent, and forget everything computed with the old weights."""


class Generator(Protocol):
    """All of a run's engines, as the driver sees them."""

    def generate(self, requests: Iterable[Request], later: Later) -> Iterator[tuple[Request, list[Completion]]]:
        """Yields each request as it finishes. Meanwhile the caller may add to `later`, which is worked off too."""

    def refit(self, version: int) -> None: ...

    def hand_back(self) -> None:
        """Let the trainer have any GPUs that it shares with the engines."""
