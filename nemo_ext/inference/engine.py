"""What the driver may ask of a generation engine, and the bookkeeping that both kinds share."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from nemo_ext.core.errors import RunError
from nemo_ext.core.trajectory import Completion, Trajectory
from nemo_ext.inference.interface import Sampling, Seed
from nemo_ext.transfer.blocks import NeededBlock
from nemo_ext.transfer.connection import Connection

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


@dataclass
class _PromptRoutes:
    """The routes of a prompt, as the first of its siblings to report had them."""

    request: int = -1
    routes: np.ndarray | None = None


class Engine(ABC):
    """It starts without weights: they come from the first refit."""

    def __init__(self) -> None:
        self.weight_version = -1
        self._open: dict[int, Request] = {}
        self._is_paused = False
        self._prompt_routes: dict[int, _PromptRoutes] = {}  # by request, until its first output

    def advance(self, requests: Sequence[Request], seconds: float = REPORT_SECONDS) -> Progress:
        """Queues the requests, decodes for about so long, and reports those that have finished."""
        if self._is_paused:
            self._is_paused = False
            self._start(list(self._open.values()))
        for siblings in by_prompt(requests):
            if len(siblings) > 1 and not siblings[0].known_routes:
                self._prompt_routes |= dict.fromkeys((request.id for request in siblings), _PromptRoutes())
        self._open |= {request.id: request for request in requests}
        self._start(requests)

        outputs, usage = [], Usage()
        for request_id, completion in self._decode(time.monotonic() + seconds, usage).items():
            outputs.append(self._output(self._open.pop(request_id), completion, is_finished=True))
        return Progress(outputs, usage)

    def pause(self) -> Progress:
        """Reports the tokens of every unfinished request. The next `advance` goes on from them, as a new prompt.

        So nothing that was computed with the present weights is used with the next.
        """
        if self._is_paused:
            return Progress([])
        self._is_paused = True
        outputs = []
        for request_id, completion in self._interrupt().items():
            request = self._open[request_id]
            outputs.append(self._output(request, completion, is_finished=False))
            self._open[request_id] = request.after(completion)
        return Progress(outputs)

    def commit(self, weight_version: int) -> None:
        """After a refit: forgets everything that was computed with the old weights."""
        if self._open and not self._is_paused:
            raise RunError("an engine's weights were changed while it was decoding")
        self._forget()
        self.weight_version = weight_version

    @abstractmethod
    def _start(self, requests: Sequence[Request]) -> None:
        """Queues them."""

    @abstractmethod
    def _decode(self, deadline: float, usage: Usage) -> dict[int, Completion]:
        """Works until about then, or until nothing is left. Returns what has finished, by request."""

    @abstractmethod
    def _interrupt(self) -> dict[int, Completion]:
        """Drops every request, and returns the tokens of those that had any."""

    @abstractmethod
    def _forget(self) -> None:
        """The engine's own part of `commit`."""

    @abstractmethod
    def wanted_weights(self) -> list[list[NeededBlock]]:
        """What each of its ranks needs from the trainer."""

    @abstractmethod
    def connect(self, connection: Connection, first_rank: int) -> None:
        """`first_rank` is its number among all engine ranks. They and the trainer's must all connect at once."""

    @abstractmethod
    def receive_weights(self, only_changes: bool) -> list[int]:
        """Takes what the trainer's `refit` sends. Returns the bytes that each of its ranks got."""

    def sleep(self) -> None:
        """Frees the GPUs, weights included. Only for an engine that takes turns with the trainer."""
        raise RunError(f"{type(self).__name__} cannot lend its memory to the trainer")

    def wake_up(self, part: str) -> None:
        """Takes back the memory of `weights`, or of `kv_cache`."""
        raise RunError(f"{type(self).__name__} cannot lend its memory to the trainer")

    def _output(self, request: Request, completion: Completion, is_finished: bool) -> Output:
        """A prompt's routes are sent once. A sibling's start where they first differ."""
        if not np.isfinite(completion.logprobs).all():  # further on, NaN would pass for "not recorded"
            raise RunError(
                f"a sampled token's log-prob is not finite, with the weights of step {self.weight_version}. "
                "The engine's weights or cache are broken: by a run that has diverged, or by a faulty refit or wake-up"
            )
        first = self._prompt_routes.pop(request.id, None)
        if first is None or completion.routes is None:
            return Output(request.id, completion, is_finished)
        own = completion.routes[: len(request.prompt)]
        if first.routes is None:
            first.request, first.routes = request.id, own
            return Output(request.id, completion, is_finished)
        differences = np.flatnonzero((own != first.routes).any(axis=(1, 2)))
        shared = int(differences[0]) if len(differences) else len(own)
        rest = replace(completion, routes=completion.routes[shared:])
        return Output(request.id, rest, is_finished, routes_like=(first.request, shared))
