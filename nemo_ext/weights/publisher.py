"""Gives the replicas new weights, and restarts the replicas that have failed."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Concatenate, Self

from nemo_ext.core.errors import WorkerFailure
from nemo_ext.inference.engine import Engine
from nemo_ext.inference.replica_client import ReplicaClient
from nemo_ext.inference.router import Router
from nemo_ext.runtime.handles import results
from nemo_ext.system.coroutines import cancel, in_thread

log = logging.getLogger(__name__)


class Publisher(ABC):
    """The base of the classes that load weights into the replicas. It works within an `async with` block.

    Restarting belongs here because a new replica has no weights, and can do nothing until it is given some. A failed
    replica is restarted with the next weights. Only when the last one has failed are all restarted at once.
    """

    def __init__(self, router: Router, restarts: int) -> None:
        """`restarts` is how many replicas may be restarted in all, from `faults.engine_restarts`."""
        self.router, self._restarts_left = router, restarts
        self._lock = asyncio.Lock()  # held while weights are loaded, and while their source may not be read

    async def __aenter__(self) -> Self:
        self._watching = asyncio.create_task(self._restart_when_none_is_left())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel([self._watching])
        await self.router.close()

    @abstractmethod
    def _load_weights(self) -> int:
        """Loads the weights into every replica, while all are paused, and returns the weights' version."""

    async def _refit(self) -> None:
        """Pauses generation, restarts failed replicas, loads the weights and resumes. The caller holds the lock."""
        await self.router.pause()
        await self._replace_failed_replicas()
        self.router.resume(await in_thread(self._load_weights))

    async def _restart_when_none_is_left(self) -> None:
        try:
            while await self.router.has_no_replica.wait():
                async with self._lock:
                    if self.router.has_no_replica.is_set():
                        await self._refit()
        except Exception as error:
            self.router.fail(error)

    async def _replace_failed_replicas(self) -> None:
        await self._retire_dead_replicas()
        if failed := [client for client in self.router.clients if client.failure]:
            if len(failed) > self._restarts_left:
                raise WorkerFailure(f"{failed[0].failure}; faults.engine_restarts are used up")
            self._restarts_left -= len(failed)
            await in_thread(self._restart, failed)

    async def _retire_dead_replicas(self) -> None:
        """Pings each replica, since one that dies while it is idle fails no call."""
        living = [client for client in self.router.clients if not client.failure]
        answers = await in_thread(lambda: [client.replica.is_alive() for client in living])
        for client, is_alive in zip(living, answers, strict=True):
            if not is_alive:
                self.router.retire(client, f"{client.replica.name} died")

    def _restart(self, failed: Sequence[ReplicaClient]) -> None:
        for client in failed:
            log.warning("%s. Starting it again.", client.failure)
            client.replica.restart()
            client.failure = None

    def _on_engines[**P](
        self, method: Callable[Concatenate[Engine, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Calls a method on the engine of every replica that has not failed, and waits for all."""
        living = [client.replica for client in self.router.clients if not client.failure]
        results([replica.engine.submit(method, *args, **kwargs) for replica in living])
