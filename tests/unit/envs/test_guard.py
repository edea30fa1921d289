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


def test_calls_that_each_need_several_requests_get_through_a_quota():
    left = 0

    async def call():
        nonlocal left
        for _ in range(2):
            is_allowed, left = left > 0, left - 1
            await asyncio.sleep(0.001)
            if not is_allowed:
                return Failure(Kind.QUOTA, "", retry_after=0.1)
        return 1

    async def run():
        nonlocal left
        guard = CallGuard("it", 512)
        calls = asyncio.gather(*(guard.run(call) for _ in range(300)))
        for _ in range(100):
            left = 200
            await asyncio.wait([calls], timeout=0.1)
        return calls.result()

    assert asyncio.run(run()) == [1] * 300


def test_a_call_that_times_out_in_a_queue_is_repeated_but_one_that_hangs_beside_quick_calls_is_not():
    async def run(places):
        guard, server, made = CallGuard("it", 512, timeout=0.4), asyncio.Semaphore(places), []

        async def call(number):
            made.append(number)
            try:
                async with asyncio.timeout(0.4), server:
                    return await asyncio.sleep(600 if number == 0 else 0.02, 1)
            except TimeoutError:
                return HANG

        return await asyncio.gather(*(guard.run(lambda n=n: call(n), "", n) for n in range(256))), made

    (queued, made_twice), (unqueued, made_once) = asyncio.run(run(8)), asyncio.run(run(256))
    assert queued == unqueued == [HANG] + [1] * 255 and len(made_twice) > 300 and len(made_once) == 256


def test_a_quota_that_would_last_for_hours_is_an_outage():
    async def call():
        return Failure(Kind.QUOTA, "", retry_after=86400)

    assert asyncio.run(CallGuard("it", 1).run(call)).kind is Kind.OUTAGE
