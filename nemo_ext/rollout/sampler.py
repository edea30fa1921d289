"""The driver's handle on the generation replicas."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

from nemo_ext.policy.trainer import Ranks
from nemo_ext.rollout.engine import Request
from nemo_ext.trajectory import Completion


class Replica(Protocol):
    def submit(self, method: str, *args: Any) -> Future:
        """Start an Engine method."""


class Sampler:
    """Where the engines share the trainer's GPUs, they start asleep, and the two take turns."""

    def __init__(self, replicas: Sequence[Replica], ranks: Ranks, takes_turns: bool) -> None:
        self._replicas, self._ranks, self._takes_turns = replicas, ranks, takes_turns
        self._has_the_gpus = False

    def refit(self, version: int) -> None:
        """Each side's weights are present only for the transfer, and the cache only after it."""
        self.hand_back()
        if self._takes_turns:
            self._ranks.call("park_optimizer")
            self._call("wake_up", "weights")
        checksums = self._ranks.call("refit")[0]
        if self._takes_turns:
            self._ranks.call("park_weights")
            self._call("wake_up", "kv_cache")
            self._has_the_gpus = True
        self._call("commit", version, checksums)

    def hand_back(self) -> None:
        """Let the trainer work. Nothing can be generated until the next refit."""
        if self._has_the_gpus:
            self._call("sleep")
            self._ranks.call("unpark")
            self._has_the_gpus = False

    def _call(self, method: str, *args: Any) -> None:
        for future in [replica.submit(method, *args) for replica in self._replicas]:
            future.result()

    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[Request, list[Completion]]]:
        """Yields each request as it finishes. A group stays on one replica, which encodes its prompt once."""
        open_requests: list[dict[int, Request]] = [{} for _ in self._replicas]
        for index, request in enumerate(requests):
            open_requests[index % len(self._replicas)][request.id] = request
        running = {
            self._replicas[index].submit("advance", list(held.values())): index
            for index, held in enumerate(open_requests)
            if held
        }
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index = running.pop(future)
                finished = [(open_requests[index].pop(id), answers) for id, answers in future.result().items()]
                if open_requests[index]:
                    running[self._replicas[index].submit("advance", [])] = index
                yield from finished
