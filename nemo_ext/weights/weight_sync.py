"""The loop's two dealings with the GPUs: it asks for them to train, and it publishes the weights."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any, Concatenate, Self

from nemo_ext.core.errors import WorkerFailure
from nemo_ext.inference.engine import Engine
from nemo_ext.inference.replica_client import ReplicaClient
from nemo_ext.inference.router import Router
from nemo_ext.runtime.handles import Call, results
from nemo_ext.system.coroutines import cancel, in_thread
from nemo_ext.trainer.rank import Rank
from nemo_ext.trainer.trainer import Trainer

log = logging.getLogger(__name__)

type Timer = Callable[[str], AbstractContextManager[None]]  # adds the time within to a phase of the step


def untimed(phase: str) -> AbstractContextManager[None]:
    """A `Timer` for work outside any step."""
    return nullcontext()


class WeightSync:
    """As it is, for a run that samples nothing. It works within an `async with` block."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        """Within this the trainer has its GPUs. Where they are shared, generation goes on at the next `publish`."""
        yield

    async def publish(self) -> None:
        """Has the replicas generate with the trainer's weights. Answers in flight go on with them."""


class Refitting(WeightSync, ABC):
    """Also starts failed replicas again, since a new one needs weights before it can do anything."""

    def __init__(
        self,
        trainer: Trainer,
        router: Router,
        connect: Callable[[], None],
        restarts: int,
        timed: Timer = untimed,
    ) -> None:
        """`connect` joins the trainer's ranks and the replicas."""
        self._trainer, self._router, self._connect = trainer, router, connect
        self._restarts_left, self._timed = restarts, timed
        self._using_the_trainer = asyncio.Lock()
        self._have_frozen_weights = False  # the replicas, from an earlier refit

    async def __aenter__(self) -> Self:
        self._watching = asyncio.create_task(self._restart_when_none_is_left())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel([self._watching])
        await self._router.close()

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        async with self._using_the_trainer:
            with self._timed("weight_sync"):
                await self._take_the_gpus()
            yield

    async def publish(self) -> None:
        with self._timed("generation"):
            await self._router.until_unheld()
        async with self._using_the_trainer:
            if not self._is_published():
                with self._timed("weight_sync"):
                    await self._refit()

    @abstractmethod
    async def _take_the_gpus(self) -> None:
        """For the trainer."""

    def _is_published(self) -> bool:
        return self._router.weight_version == self._trainer.weight_version

    async def _restart_when_none_is_left(self) -> None:
        """While any replica lives, the others wait for the next refit."""
        try:
            while await self._router.has_no_replica.wait():
                async with self._using_the_trainer:
                    if self._router.has_no_replica.is_set():
                        await self._refit()
        except Exception as error:
            self._router.fail(error)

    async def _refit(self) -> None:
        await self._router.pause()
        await self._replace_the_failed()
        await in_thread(self._transfer)
        self._router.resume(self._trainer.weight_version)

    async def _replace_the_failed(self) -> None:
        await self._retire_the_dead()
        if failed := [client for client in self._router.clients if client.failure]:
            if len(failed) > self._restarts_left:
                raise WorkerFailure(f"{failed[0].failure}; faults.engine_restarts are used up")
            self._restarts_left -= len(failed)
            await in_thread(self._restart, failed)
            await in_thread(self._connect)
            self._have_frozen_weights = False

    async def _retire_the_dead(self) -> None:
        """One that dies while it is idle fails no call."""
        living = [client for client in self._router.clients if not client.failure]
        answers = await in_thread(lambda: [client.replica.is_alive() for client in living])
        for client, is_alive in zip(living, answers, strict=True):
            if not is_alive:
                self._router.retire(client, f"{client.replica.name} died")

    def _restart(self, failed: Sequence[ReplicaClient]) -> None:
        for client in failed:
            log.warning("%s. Starting it again.", client.failure)
            client.replica.restart()
            client.failure = None

    def _transfer(self) -> None:
        self._send_weights(only_changes=self._have_frozen_weights)
        self._have_frozen_weights = True
        self._on_engines(Engine.commit, self._trainer.weight_version)

    def _send_weights(self, only_changes: bool) -> None:
        """Both sides are watched at once, since either would wait for the other if that failed."""
        calls: list[Call[Any]] = []
        calls += [client.replica.engine.submit(Engine.receive_weights, only_changes) for client in self._router.clients]
        calls += self._trainer.ranks.submit(Rank.refit, only_changes)
        results(calls)

    def _on_engines[**P](
        self, method: Callable[Concatenate[Engine, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        living = [client.replica for client in self._router.clients if not client.failure]
        results([replica.engine.submit(method, *args, **kwargs) for replica in living])


class SeparateGpus(Refitting):
    """The replicas decode while the trainer works, and stop only for the refit."""

    async def _take_the_gpus(self) -> None:
        """It has them always."""


class SharedGpus(Refitting):
    """Replicas and trainer take turns at computing, and both stay in memory."""

    _engines_have_the_gpus = False

    async def _take_the_gpus(self) -> None:
        await self._router.pause()
        self._engines_have_the_gpus = False

    async def _refit(self) -> None:
        await super()._refit()
        self._engines_have_the_gpus = True

    def _is_published(self) -> bool:
        return self._engines_have_the_gpus and super()._is_published()


class SharedGpuMemory(SharedGpus):
    """Each side also gives up its memory while the other works. The replicas start asleep."""

    _is_parked = False

    async def _take_the_gpus(self) -> None:
        await super()._take_the_gpus()
        if self._is_parked:
            await self._replace_the_failed()  # first, since a killed replica takes a while to free its memory
            await in_thread(self._unpark)

    def _transfer(self) -> None:
        """Both sides' weights are present only for the transfer, and the cache only after it."""
        ranks = self._trainer.ranks
        self._unpark()
        ranks.call(Rank.park_optimizer)
        self._on_engines(Engine.wake_up, "weights")
        self._send_weights(only_changes=False)  # they lost all in their sleep
        ranks.call(Rank.park_weights)
        self._is_parked = True
        self._on_engines(Engine.wake_up, "kv_cache")
        self._on_engines(Engine.commit, self._trainer.weight_version)

    def _restart(self, failed: Sequence[ReplicaClient]) -> None:
        """A new replica sizes its cache by the free memory, so both sides make way for it."""
        ranks = self._trainer.ranks
        if self._is_parked:
            self._on_engines(Engine.sleep)
        else:
            ranks.call(Rank.park_optimizer)
            ranks.call(Rank.park_weights)
        super()._restart(failed)
        ranks.call(Rank.unpark)
        self._is_parked = False

    def _unpark(self) -> None:
        if self._is_parked:
            self._on_engines(Engine.sleep)
            self._trainer.ranks.call(Rank.unpark)
            self._is_parked = False
