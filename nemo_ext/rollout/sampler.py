"""The driver's handle on the generation replicas."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

from nemo_ext.rollout.engine import Request
from nemo_ext.trajectory import Completion


class Replica(Protocol):
    def submit(self, method: str, *args: Any) -> Future:
        """Start an Engine method."""


class Sampler:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas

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
