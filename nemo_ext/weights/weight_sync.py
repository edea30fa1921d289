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
    """The interface through which a step gives the GPUs to the trainer, and then sends new weights to the engines."""

    def training(self) -> AbstractAsyncContextManager[Trainer]:
        """Returns an async context manager that gives the trainer its GPUs, and yields the trainer.

        The trainer can train, compute log-probs and save within the block. Engines that share its GPUs stay paused
        after the block, until the next `publish`. So a second block before that costs nothing.
        """

    async def publish(self) -> None:
        """Sends the trainer's current weights to the inference replicas. Unfinished answers continue with them."""


class TrainerOnly:
    """Gives access to the trainer in a run without inference engines, where there are no GPUs to share.

    It implements `WeightSync` for SFT, DPO, and training on recorded rollouts.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._lock = trainer, asyncio.Lock()

    @asynccontextmanager
    async def training(self) -> AsyncIterator[Trainer]:
        """Yields the trainer, which always holds its GPUs."""
        async with self._lock:
            yield self._trainer

    async def publish(self) -> None:
        """Does nothing, since the run has no inference replicas to send weights to."""


class GpuSharing(Enum):
    """The ways in which the trainer and the inference engines can share GPUs. A run uses one throughout."""

    SEPARATE = auto()  # each side has its own GPUs, and the engines pause only for a refit
    COLOCATED = auto()  # one side computes at a time, and both stay in memory
    SLEEP_MODE = auto()  # one side computes at a time, and the other gives up its memory; the engines start asleep


class GpuHolder(Enum):
    """Which side may currently compute on the GPUs: the trainer, the inference engines, or both."""

    TRAINER = auto()  # the engines are paused, and in sleep mode asleep; a run starts so
    ENGINES = auto()  # the trainer is idle, and in sleep mode offloaded to the host
    BOTH = auto()  # with separate GPUs, from the first refit on


class TrainerAndEngines(Publisher):
    """Hands shared GPUs between the trainer and the inference engines, and sends the engines the trainer's weights.

    It implements `WeightSync` for a run that has both.
    """

    def __init__(
        self,
        trainer: Trainer,
        router: Router,
        sharing: GpuSharing,
        connect: Callable[[], None],
        restarts: int,
        timed: Timer,
    ) -> None:
        """Prepares to share GPUs and weights between `trainer` and the inference replicas behind `router`.

        `connect` connects the trainer's ranks to the replicas for weight transfers. It is called again after a replica
        has restarted.
        """
        super().__init__(router, restarts)
        self._trainer, self._sharing, self._connect, self._timed = trainer, sharing, connect, timed
        self._holder = GpuHolder.TRAINER
        self._replicas_have_frozen_weights = False  # if so, a refit sends only the tensors that training changes

    @asynccontextmanager
    async def training(self) -> AsyncIterator[Trainer]:
        """Gives the trainer its GPUs and yields it. Engines that share them stay paused until the next `publish`."""
        async with self._lock:
            with self._timed("weight_sync"):
                if self._holder is GpuHolder.ENGINES:
                    await self.router.pause()
                    if self._sharing is GpuSharing.SLEEP_MODE:
                        # Do this first, since a killed replica takes a while to free its GPU memory.
                        await self._replace_failed_replicas()
                    await in_thread(self._return_gpus_to_trainer)
            yield self._trainer

    async def publish(self) -> None:
        """Sends the trainer's weights to the replicas and resumes generation, unless they already run those weights."""
        with self._timed("generation"):  # wait for any batch that must be sampled with one weight version
            await self.router.until_weights_released()
        async with self._lock:
            if self._holder is GpuHolder.TRAINER or self.router.weight_version != self._trainer.weight_version:
                with self._timed("weight_sync"):
                    await self._refit()

    def _load_weights(self) -> int:
        if self._sharing is GpuSharing.SLEEP_MODE:
            # Both sides' weights are on the GPUs only during the transfer, and the KV cache only after it.
            self._return_gpus_to_trainer()
            self._trainer.ranks.call(Rank.offload_optimizer)
            self._on_engines(Engine.wake_up, "weights")
            self._send_weights(only_changes=False)  # a sleeping engine has dropped its frozen weights too
            self._trainer.ranks.call(Rank.offload_weights)
            self._on_engines(Engine.wake_up, "kv_cache")
        else:
            self._send_weights(only_changes=self._replicas_have_frozen_weights)
            self._replicas_have_frozen_weights = True
        self._on_engines(Engine.commit, self._trainer.weight_version)
        self._holder = GpuHolder.BOTH if self._sharing is GpuSharing.SEPARATE else GpuHolder.ENGINES
        return self._trainer.weight_version

    def _send_weights(self, only_changes: bool) -> None:
        """Transfers the weights from the trainer's ranks to every replica. `only_changes` leaves out frozen tensors.

        Both sides' calls are awaited together, since either side would wait for ever if the other failed.
        """
        calls: list[Call[Any]] = []
        calls += [client.replica.engine.submit(Engine.receive_weights, only_changes) for client in self.router.clients]
        calls += self._trainer.ranks.submit(Rank.refit, only_changes)
        results(calls)

    def _return_gpus_to_trainer(self) -> None:
        """Hands the shared GPUs to the trainer. The engines must be paused already.

        In sleep mode, this puts the engines to sleep and moves the trainer's state back to the GPUs.
        """
        if self._sharing is GpuSharing.SLEEP_MODE and self._holder is GpuHolder.ENGINES:
            self._on_engines(Engine.sleep)
            self._trainer.ranks.call(Rank.restore_to_gpu)
        self._holder = GpuHolder.TRAINER

    def _restart(self, failed: Sequence[ReplicaClient]) -> None:
        if self._sharing is GpuSharing.SLEEP_MODE:
            # A new replica sizes its KV cache by the free memory, so both sides free theirs first.
            if self._holder is GpuHolder.ENGINES:
                self._on_engines(Engine.sleep)
            else:
                self._trainer.ranks.call(Rank.offload_optimizer)
                self._trainer.ranks.call(Rank.offload_weights)
            super()._restart(failed)
            self._trainer.ranks.call(Rank.restore_to_gpu)
            self._holder = GpuHolder.TRAINER
        else:
            super()._restart(failed)
        self._connect()
        self._replicas_have_frozen_weights = False
