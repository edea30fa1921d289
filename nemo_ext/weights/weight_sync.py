"""Decides whether the trainer or the engines hold the GPUs, and sends the trainer's weights to the engines."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from enum import Enum, auto
from typing import Any, Protocol

from nemo_ext.inference.engine import Engine
from nemo_ext.inference.replica_client import ReplicaClient
from nemo_ext.inference.router import Router
from nemo_ext.runtime.handles import Call, results
from nemo_ext.system.coroutines import in_thread
from nemo_ext.trainer.rank import Rank
from nemo_ext.trainer.trainer import Trainer
from nemo_ext.weights.publisher import Publisher

type Timer = Callable[[str], AbstractContextManager[None]]  # adds the time of a block to the named phase of the step


class WeightSync(Protocol):
    """A step's two dealings with the GPUs: taking them to train, and handing the new weights to the engines."""

    def training(self) -> AbstractAsyncContextManager[Trainer]:
        """Gives the trainer its GPUs, and yields the handle that can train, score and save within the block.

        Engines that share those GPUs stay paused after the block, until the next `publish`. So a second block before
        that costs nothing.
        """

    async def publish(self) -> None:
        """Has the replicas generate with the trainer's current weights. Answers in flight continue with them."""


class TrainerOnly:
    """The `WeightSync` of a run that has no engines: SFT, DPO, or training on recorded groups."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._lock = trainer, asyncio.Lock()

    @asynccontextmanager
    async def training(self) -> AsyncIterator[Trainer]:
        """Yields the trainer, which always holds its GPUs."""
        async with self._lock:
            yield self._trainer

    async def publish(self) -> None:
        """Does nothing, since there are no replicas."""


class GpuSharing(Enum):
    """How the trainer and the engines share the GPUs. It is fixed for a run."""

    SEPARATE = auto()  # each side has its own GPUs, and the engines pause only for a refit
    COLOCATED = auto()  # one side computes at a time, and both stay in memory
    SLEEP_MODE = auto()  # one side computes at a time, and the other gives up its memory; the engines start asleep


class GpuHolder(Enum):
    """Which side may compute at present."""

    TRAINER = auto()  # the engines are paused, and in sleep mode asleep; a run starts so
    ENGINES = auto()  # the trainer is idle, and in sleep mode offloaded to the host
    BOTH = auto()  # with separate GPUs, from the first refit on


class TrainerAndEngines(Publisher):
    """The `WeightSync` of a run that generates. It refits the replicas from the trainer's ranks."""

    def __init__(
        self,
        trainer: Trainer,
        router: Router,
        sharing: GpuSharing,
        connect: Callable[[], None],
        restarts: int,
        timed: Timer,
    ) -> None:
        """`connect` joins the trainer's ranks to the replicas. It is called again after a replica has restarted."""
        super().__init__(router, restarts)
        self._trainer, self._sharing, self._connect, self._timed = trainer, sharing, connect, timed
        self._holder = GpuHolder.TRAINER
        self._replicas_have_frozen_weights = False  # then a refit sends only the tensors that training changes

    @asynccontextmanager
    async def training(self) -> AsyncIterator[Trainer]:
        """Gives the trainer its GPUs for the block, as `WeightSync.training` describes."""
        async with self._lock:
            with self._timed("weight_sync"):
                if self._holder is GpuHolder.ENGINES:
                    await self.router.pause()
                    if self._sharing is GpuSharing.SLEEP_MODE:
                        # First, since a killed replica takes a while to free its memory.
                        await self._replace_failed_replicas()
                    await in_thread(self._return_gpus_to_trainer)
            yield self._trainer

    async def publish(self) -> None:
        """Refits the replicas, unless they are already generating with the trainer's current weights."""
        with self._timed("generation"):  # a batch that must have one version of the weights is still being sampled
            await self.router.until_unheld()
        async with self._lock:
            if self._holder is GpuHolder.TRAINER or self.router.weight_version != self._trainer.weight_version:
                with self._timed("weight_sync"):
                    await self._refit()

    def _load_weights(self) -> int:
        if self._sharing is GpuSharing.SLEEP_MODE:
            # Both sides' weights are on the GPUs only during the transfer, and the KV cache only after it.
            self._return_gpus_to_trainer()
            self._trainer.ranks.call(Rank.park_optimizer)
            self._on_engines(Engine.wake_up, "weights")
            self._send_weights(only_changes=False)  # a sleeping engine has dropped its frozen weights too
            self._trainer.ranks.call(Rank.park_weights)
            self._on_engines(Engine.wake_up, "kv_cache")
        else:
            self._send_weights(only_changes=self._replicas_have_frozen_weights)
            self._replicas_have_frozen_weights = True
        self._on_engines(Engine.commit, self._trainer.weight_version)
        self._holder = GpuHolder.BOTH if self._sharing is GpuSharing.SEPARATE else GpuHolder.ENGINES
        return self._trainer.weight_version

    def _send_weights(self, only_changes: bool) -> None:
        """Runs one transfer. Both sides are watched together, since either would wait for ever if the other failed."""
        calls: list[Call[Any]] = []
        calls += [client.replica.engine.submit(Engine.receive_weights, only_changes) for client in self.router.clients]
        calls += self._trainer.ranks.submit(Rank.refit, only_changes)
        results(calls)

    def _return_gpus_to_trainer(self) -> None:
        """Makes the trainer the holder of shared GPUs. The engines must be paused already."""
        if self._sharing is GpuSharing.SLEEP_MODE and self._holder is GpuHolder.ENGINES:
            self._on_engines(Engine.sleep)
            self._trainer.ranks.call(Rank.unpark)
        self._holder = GpuHolder.TRAINER

    def _restart(self, failed: Sequence[ReplicaClient]) -> None:
        if self._sharing is GpuSharing.SLEEP_MODE:
            # A new replica sizes its KV cache by the free memory, so both sides make way for it.
            if self._holder is GpuHolder.ENGINES:
                self._on_engines(Engine.sleep)
            else:
                self._trainer.ranks.call(Rank.park_optimizer)
                self._trainer.ranks.call(Rank.park_weights)
            super()._restart(failed)
            self._trainer.ranks.call(Rank.unpark)
            self._holder = GpuHolder.TRAINER
        else:
            super()._restart(failed)
        self._connect()
        self._replicas_have_frozen_weights = False
