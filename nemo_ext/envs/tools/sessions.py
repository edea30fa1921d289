"""Keeps track of the open episodes of a user's environment, and of the process in which each one's instance lives."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial

from nemo_ext.config.tools import Tools
from nemo_ext.core.failures import Failure, Kind
from nemo_ext.data.sample import Sample
from nemo_ext.envs.tools.hosted import HostedEnvironment
from nemo_ext.envs.tools.interface import RawContent
from nemo_ext.envs.tools.pictures import StoredPicture
from nemo_ext.system.user_process.parent import Deadline
from nemo_ext.system.user_process.pool import Lease, ProcessLost, UserPool


class Lost(Enum):
    """The result of a step whose instance was lost with its process, through no fault that is known to be its own."""

    INSTANCE = auto()


@dataclass
class _Session:
    """One open episode of the environment."""

    lease: Lease
    sample: Sample
    pictures: Sequence[StoredPicture]
    is_reset: bool = False
    step: asyncio.Task[object] | None = None  # the step in flight
    closing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Sessions:
    """The open episodes of a user's environment, by their numbers. Use it on one event loop."""

    def __init__(self, settings: Tools, ray_address: str | None) -> None:
        self._pool = UserPool("the environment", partial(HostedEnvironment, settings, ray_address), 1)
        self._deadline = Deadline(settings.timeout, "tools.timeout")
        self._open: dict[int, _Session] = {}

    async def open(self, number: int, sample: Sample, pictures: Sequence[StoredPicture]) -> None:
        """Registers a new episode. Its instance is created and reset at its first step."""
        self._open[number] = _Session(await self._pool.lease(), sample, pictures)

    async def step(self, number: int, text: str) -> tuple[RawContent, float, bool] | Failure | Lost:
        """Steps an episode with the policy's turn, and returns the observation, the reward and whether it is done.

        After `Lost.INSTANCE`, the next step goes to a new instance, so the episode must be played from its start.
        """
        session = self._open[number]
        session.step = asyncio.current_task()
        try:
            if not session.is_reset and (failure := await self._reset(number, session)):
                return failure
            return await session.lease.call(self._deadline, HostedEnvironment.step, number, text)
        except ProcessLost:
            session.is_reset = False
            return Lost.INSTANCE
        finally:
            session.step = None

    async def has_process(self, number: int) -> bool:
        """Whether an episode's next step can run at once. After a loss, it may have to wait for a new process."""
        return self._open[number].lease.process.is_settled.is_set()

    async def close(self, number: int) -> Failure | None:
        """Ends any step of an episode, and closes its instance. Returns the failure if the instance's `close` fails."""
        if (session := self._open.get(number)) is None:
            return None
        async with session.closing:
            if number not in self._open:
                return None
            if session.step:
                session.step.cancel()
                await asyncio.wait([session.step])
            try:
                return await self._close_instance(number, session)
            finally:
                del self._open[number]
                session.lease.release()

    async def close_all(self) -> None:
        """Closes every open episode, and then ends the environment's processes."""
        await asyncio.gather(*map(self.close, list(self._open)))
        await self._pool.close()

    async def _reset(self, number: int, session: _Session) -> Failure | None:
        """Creates and resets an episode's instance. The policy has no part in that, so a failure is an outage."""
        arguments = number, session.sample, session.pictures
        failure = await session.lease.call(self._deadline, HostedEnvironment.reset, *arguments)
        if failure is None:
            session.is_reset = True
            return None
        await self._close_instance(number, session)
        if failure.kind is Kind.QUOTA:
            return failure
        return replace(failure, kind=Kind.OUTAGE, reason=f"it could not be reset: {failure.reason}")

    async def _close_instance(self, number: int, session: _Session) -> Failure | None:
        process = session.lease.process
        if process.is_settled.is_set() and not (process.end_failure or session.lease.has_lost_state):
            with suppress(ProcessLost):
                return await session.lease.call(self._deadline, HostedEnvironment.close, number)
            session.lease.has_lost_state = True  # for a later step to find
        return None
