"""What the driver may ask of a generation engine, and the types of its requests and replies."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from nemo_ext.core.errors import RunError
from nemo_ext.core.trajectory import Completion, Trajectory
from nemo_ext.inference.interface import Sampling, Seed
from nemo_ext.runtime.handles import uses_storage
from nemo_ext.system.hashing import hash_files
from nemo_ext.transfer.blocks import NeededBlock
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.reading import BlockReader

REPORT_SECONDS = 0.25  # of decoding between two reports to the driver, at least


@dataclass(frozen=True)
class Request:
    """One turn to sample. Siblings come next to each other, and have the very same prompt object."""

    id: int
    prompt: Trajectory
    sampling: Sampling
    seed: Seed
    known_routes: int = 0  # places whose routes the driver has, and does not want again

    def after(self, part: Completion) -> Self:
        """The request for the rest of a turn that was interrupted."""
        prompt = self.prompt.followed_by_ids(part.token_ids)
        room = self.sampling.max_new_tokens - len(part.token_ids)
        return replace(
            self,
            prompt=prompt,
            sampling=replace(self.sampling, max_new_tokens=room),
            seed=Seed.of(self.seed.value, self.seed.index, "after", len(prompt)),
            known_routes=len(prompt) - 1,
        )


@dataclass(frozen=True)
class Output:
    """A request's new tokens."""

    request: int
    completion: Completion
    is_finished: bool
    routes_like: tuple[int, int] | None = None  # an earlier output's request, and how many first routes it shares


@dataclass
class Usage:
    """How much an engine has decoded."""

    iterations: int = 0
    tokens: int = 0
    slot_seconds: float = 0.0  # the time that each turn spent in a running batch, summed

    def add(self, other: "Usage") -> None:
        """Counts the other's work too."""
        self.iterations += other.iterations
        self.tokens += other.tokens
        self.slot_seconds += other.slot_seconds


@dataclass(frozen=True)
class Progress:
    """What has happened since the engine last reported."""

    outputs: list[Output]
    usage: Usage = field(default_factory=Usage)


def by_prompt(requests: Iterable[Request]) -> list[list[Request]]:
    """Runs of siblings, whose prompt is worth preparing and prefilling once."""
    runs = itertools.groupby(requests, lambda request: (id(request.prompt), request.sampling))
    return [list(siblings) for _, siblings in runs]


class Engine(ABC):
    """The interface of a generation engine. An engine starts without weights, and gets them from a refit or from
    files.
    """

    @abstractmethod
    def advance(self, requests: Sequence[Request], seconds: float = REPORT_SECONDS) -> Progress:
        """Queues the requests, decodes for about `seconds`, and reports the requests that have finished."""

    @abstractmethod
    def pause(self) -> Progress:
        """Stops decoding, and reports the tokens of every unfinished request.

        The next `advance` continues each from those tokens, as a new prompt. So nothing that was computed with the
        present weights is used with the next.
        """

    @abstractmethod
    def commit(self, weight_version: int) -> None:
        """Records the version of newly loaded weights, and drops every cache that was computed with the old ones."""

    @abstractmethod
    def needed_weights(self) -> list[list[NeededBlock]]:
        """Returns, for each of the engine's ranks, the blocks of the model's tensors that it needs."""

    @abstractmethod
    def connect(self, connection: Connection, first_rank: int) -> None:
        """Joins the engine's ranks to the trainer's for refits. All ranks of both sides must connect at once.

        `first_rank` is the number of this engine's first rank among the ranks of all engines.
        """

    @abstractmethod
    def receive_weights(self, only_changes: bool) -> list[int]:
        """Receives the weights that the trainer's `refit` sends. Returns the bytes that each rank received."""

    @uses_storage
    def read_weights(self, reader: BlockReader) -> None:
        """Has each rank read its own shard of the weights from files, where there is no trainer to send them."""
        raise RunError(f"{type(self).__name__} cannot read weights from files")

    @uses_storage
    def hash_files(self, paths: Sequence[Path]) -> list[str]:
        """Returns the checksum of each file, computed on the engine's node."""
        return hash_files(paths)

    def sleep(self) -> None:
        """Frees the engine's GPU memory, weights included, for a trainer that shares those GPUs."""
        raise RunError(f"{type(self).__name__} cannot lend its memory to the trainer")

    def wake_up(self, part: str) -> None:
        """Allocates again the GPU memory of one part, which is `weights` or `kv_cache`, after `sleep`."""
        raise RunError(f"{type(self).__name__} cannot lend its memory to the trainer")
