"""The driver's handle on the generation replicas: their requests, their turns on shared GPUs, their replacement."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from nemo_ext.cluster.actors import Call, results
from nemo_ext.cluster.placement import Workers
from nemo_ext.cluster.replica import Replica
from nemo_ext.config.schema import Recipe
from nemo_ext.errors import WorkerFailure
from nemo_ext.rollout.engine import Later, Request
from nemo_ext.trajectory import Completion

log = logging.getLogger(__name__)

_COMPANY_SECONDS = 0.1  # a next turn waits this long for others to share its batch


class Sampler:
    """Where the engines share the trainer's GPUs, they start asleep, and the two take turns."""

    def __init__(self, workers: Workers, recipe: Recipe) -> None:
        self._workers, self._engines, self._ranks = workers, workers.engines, workers.ranks
        self._takes_turns, self._restarts_left = recipe.takes_turns, recipe.faults.engine_restarts
        self._has_the_gpus = False
        self._version = -1

    def generate(self, requests: Iterable[Request], later: Later) -> Iterator[tuple[Request, list[Completion]]]:
        if self._takes_turns and not self._has_the_gpus:
            self.refit(self._version)
        unfinished: dict[Replica, dict[int, Request]] = {engine: {} for engine in self._engines}
        for request in requests:
            unfinished[self._replica_for(request)][request.id] = request
        while failures := (yield from self._work_through(unfinished, later)):
            self._replace(failures)
            self.refit(self._version)

    def _replica_for(self, request: Request) -> Replica:
        return self._engines[request.group % len(self._engines)]

    def _work_through(self, unfinished: dict[Replica, dict[int, Request]], later: Later) -> Any:
        """Runs until each replica has finished or failed, and returns the failures."""
        unsent = {engine: list(held.values()) for engine, held in unfinished.items()}
        running: dict[Call, Replica] = {}
        failures: dict[Replica, str] = {}
        finished: list[tuple[Request, list[Completion]]] = []
        while True:
            for future in [future for future in later if future.done()]:
                later.remove(future)
                if request := future.result():
                    unfinished[self._replica_for(request)][request.id] = request
                    unsent.setdefault(self._replica_for(request), []).append(request)
            for engine, held in unfinished.items():
                if held and engine not in failures and engine not in running.values():
                    running[engine.submit("advance", unsent.pop(engine, []))] = engine
            yield from finished
            if not running and (failures or not later):
                return failures
            finished = []
            for call in self._settled(running, later):
                engine = running.pop(call)
                try:
                    (outcome,) = results([call])
                    finished += [(unfinished[engine].pop(id), answers) for id, answers in outcome.items()]
                except WorkerFailure as failure:
                    failures[engine] = str(failure)

    def _settled(self, running: Collection[Call], later: Later) -> list[Call]:
        """Waits for a call to return or run out of time or, while a replica is idle, for a tool."""
        tools = later if len(running) < len(self._engines) else set()
        seconds = min(call.deadline for call in running) - time.monotonic() if running else None
        wait([*running, *tools], seconds, FIRST_COMPLETED)
        if not any(call.done() for call in running):
            wait(tools, _COMPANY_SECONDS)
        return [call for call in running if call.done() or call.deadline <= time.monotonic()]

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
