"""When calls of users' code may start: the pause for a quota, and the circuit breaker."""

import asyncio
import random
import time

import pytest

from nemo_ext.core.failures import Failure, Kind
from nemo_ext.envs import circuit_breaker
from nemo_ext.envs.guard import CallGuard

HANG = Failure(Kind.HANG, "no reply")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(circuit_breaker, "_SECONDS", 0)


async def batch(guard, hangs, made, group_size=8):
    """Makes a call for each of `hangs`. One that hangs takes as long as thousands of sound ones, as in a real run."""

    async def call(number):
        made.append(number)
        await asyncio.sleep(0.02 * hangs[number])
        return HANG if hangs[number] else 1

    return await asyncio.gather(*(guard.run(lambda n=n: call(n), "", n // group_size) for n in range(len(hangs))))


@pytest.mark.parametrize(("workers", "share"), [(16, 0.03), (512, 0.03), (16, 0.4)])
def test_a_share_of_hangs_costs_no_sound_call_its_result(workers, share):
    chance = random.Random(0)
    hangs = [chance.random() < share for _ in range(1024)]
    assert asyncio.run(batch(CallGuard("it", workers), hangs, [])) == [HANG if each else 1 for each in hangs]


def test_code_that_always_hangs_is_soon_left_alone_and_is_called_again_once_it_works():
    async def run():
        guard, made = CallGuard("it", 4), []
        down = await batch(guard, [True] * 400, made)
        assert len(made) <= 24 and down[-1].kind is Kind.OUTAGE and down[-1].reason.endswith("no reply")
        assert await batch(guard, [True] + [False] * 99, []) == [HANG] + [1] * 99

    asyncio.run(run())


def test_one_prompt_whose_answers_all_hang_does_not_condemn_the_code():
    assert asyncio.run(batch(CallGuard("it", 4), [True] * 32 + [False] * 32, [], group_size=32))[32:] == [1] * 32


def test_a_quota_pauses_every_call_once_and_fails_none():
    starts = []

    async def call():
        starts.append(time.monotonic())
        await asyncio.sleep(0)
        return Failure(Kind.QUOTA, "", retry_after=0.3) if time.monotonic() < starts[0] + 0.3 else 1

    async def run():
        guard = CallGuard("it", 4)
        return await asyncio.gather(*(guard.run(call) for _ in range(40)))

    assert asyncio.run(run()) == [1] * 40
    assert len(starts) <= 44 and min(starts[4:]) >= starts[0] + 0.3


def test_a_quota_that_would_last_for_hours_is_an_outage():
    async def call():
        return Failure(Kind.QUOTA, "", retry_after=86400)

    assert asyncio.run(CallGuard("it").run(call)).kind is Kind.OUTAGE
