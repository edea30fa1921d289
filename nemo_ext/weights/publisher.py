"""The base class that loads new weights into the inference replicas, and restarts the replicas that have failed."""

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
    """The base of the classes that load weights into the inference replicas. Use it in an `async with` block.

    It also restarts failed replicas, because a new replica can do nothing until it is given weights. A failed replica
    is normally restarted at the next weight update. If every replica has failed, all are restarted without waiting for
    one.
    """

    def __init__(self, router: Router, restarts: int) -> None:
        """Prepares to load weights into the inference replicas behind `router`, and to restart those that fail.

        `restarts` is the most replica restarts in the run: `faults.engine_restarts`.
        """
        self.router, self._restarts_left = router, restarts
        self._lock = asyncio.Lock()  # held while weights are being loaded, and while the trainer is in use

    async def __aenter__(self) -> Self:
        self._watching = asyncio.create_task(self._restart_when_none_is_left())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel([self._watching])
        await self.router.close()

    @abstractmethod
    def _load_weights(self) -> int:
        """Loads the weights into every paused inference replica, and returns how many steps they were trained for."""

    async def _refit(self) -> None:
        """Pauses generation, restarts failed replicas, loads the weights and resumes. The caller holds the lock."""
        await self.router.pause()
        await self._replace_failed_replicas()
        self.router.resume(await in_thread(self._load_weights))

    async def _restart_when_none_is_left(self) -> None:
        """Runs in the background, and restarts the replicas and reloads their weights whenever all of them have failed.

        If that fails, the router raises the error to every caller that is waiting for tokens.
        """
        try:
            while await self.router.has_no_replica.wait():
                async with self._lock:
                    if self.router.has_no_replica.is_set():
                        await self._refit()
        except Exception as error:
            self.router.fail(error)

    async def _replace_failed_replicas(self) -> None:
        """Restarts every failed replica. Raises `WorkerFailure` if that would exceed `faults.engine_restarts`."""
        await self._retire_dead_replicas()
        if failed := [client for client in self.router.clients if client.failure]:
            if len(failed) > self._restarts_left:
                raise WorkerFailure(f"{failed[0].failure}; faults.engine_restarts are used up")
            self._restarts_left -= len(failed)
            await in_thread(self._restart, failed)

    async def _retire_dead_replicas(self) -> None:
        """Pings each replica and marks the dead ones as failed, since one that dies while idle causes no error."""
        living = [client for client in self.router.clients if not client.failure]
        alive = await in_thread(lambda: [client.replica.is_alive() for client in living])
        for client, is_alive in zip(living, alive, strict=True):
            if not is_alive:
                self.router.retire(client, f"{client.replica.name} died")

    def _restart(self, failed: Sequence[ReplicaClient]) -> None:
        """Starts new processes for the failed replicas, and blocks until they are up. They have no weights yet."""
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
