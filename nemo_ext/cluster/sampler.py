"""The driver's handle on the generation replicas: their requests, their turns on shared GPUs, their replacement."""

import logging
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from nemo_ext.cluster.actors import results
from nemo_ext.cluster.placement import Workers
from nemo_ext.cluster.replica import Replica
from nemo_ext.config.schema import Recipe
from nemo_ext.errors import WorkerFailure
from nemo_ext.rollout.engine import Request
from nemo_ext.trajectory import Completion

log = logging.getLogger(__name__)


class Sampler:
    """Where the engines share the trainer's GPUs, they start asleep, and the two take turns."""

    def __init__(self, workers: Workers, recipe: Recipe) -> None:
        self._workers, self._engines, self._ranks = workers, workers.engines, workers.ranks
        self._takes_turns, self._restarts_left = recipe.takes_turns, recipe.faults.engine_restarts
        self._has_the_gpus = False
        self._version = -1

    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[Request, list[Completion]]]:
        """Yields each request as it finishes. A group stays on one replica, which encodes its prompt once."""
        if self._takes_turns and not self._has_the_gpus:
            self.refit(self._version)
        unfinished: dict[Replica, dict[int, Request]] = {engine: {} for engine in self._engines}
        for index, request in enumerate(requests):
            unfinished[self._engines[index % len(self._engines)]][request.id] = request
        while failures := (yield from self._work_through(unfinished)):
            self._replace(failures)
            self.refit(self._version)

    def _work_through(self, unfinished: dict[Replica, dict[int, Request]]) -> Any:
        """Runs until each replica has finished or failed, and returns the failures."""
        running = {engine.submit("advance", list(held.values())): engine for engine, held in unfinished.items() if held}
        failures: dict[Replica, str] = {}
        while running:
            earliest = min(running, key=lambda call: call.deadline)
            wait(running, earliest.deadline - time.monotonic(), FIRST_COMPLETED)
            for call in [call for call in running if call.done()] or [earliest]:
                engine = running.pop(call)
                try:
                    (outcome,) = results([call])
                except WorkerFailure as failure:
                    failures[engine] = str(failure)
                    continue
                finished = [(unfinished[engine].pop(id), answers) for id, answers in outcome.items()]
                if unfinished[engine]:
                    running[engine.submit("advance", [])] = engine
                yield from finished
        return failures

    def refit(self, version: int) -> None:
        """Each side's weights are present only for the transfer, and the cache only after it."""
        self._version = version
        self._replace({engine: f"{engine.name} died" for engine in self._engines if not engine.is_alive()})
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
        if self._has_the_gpus:
            self._call("sleep")
            self._ranks.call("unpark")
            self._has_the_gpus = False

    def _replace(self, failures: dict[Replica, str]) -> None:
        if not failures:
            return
        if len(failures) > self._restarts_left:
            raise WorkerFailure(f"{next(iter(failures.values()))}; faults.engine_restarts are used up")
        self._restarts_left -= len(failures)
        if self._takes_turns:  # a new engine sizes its cache by the free memory
            if self._has_the_gpus:
                results([engine.submit("sleep") for engine in self._engines if engine not in failures])
            else:
                self._ranks.call("park_optimizer")
                self._ranks.call("park_weights")
        for engine, reason in failures.items():
            log.warning("%s. Starting it again.", reason)
            engine.restart()
        if self._takes_turns:
            self._ranks.call("unpark")
            self._has_the_gpus = False
        self._workers.connect()

    def _call(self, method: str, *args: Any) -> None:
        results([engine.submit(method, *args) for engine in self._engines])
