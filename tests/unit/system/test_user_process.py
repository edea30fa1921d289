"""The processes that host users' code: deadlines, crashes, and what they leave behind."""

import asyncio
import email.utils
import signal
import time
from collections import Counter

import pytest

from nemo_ext.core.failures import Failure, Kind, Outage, QuotaExceeded
from nemo_ext.system.coroutines import PrioritySemaphore
from nemo_ext.system.user_process.parent import Deadline
from nemo_ext.system.user_process.pool import UserPool
from tests.support.processes import assert_ended, noted
from tests.support.unruly import LOG, Hosted

LONG, SHORT = Deadline(60, "long"), Deadline(1, "short")


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.setenv(LOG, str(tmp_path / "log"))
    return tmp_path / "log"


def with_pool(work, is_serial=False, build=Hosted):
    async def run():
        pool = UserPool("the test", build, 1, is_serial)
        try:
            return await work(pool)
        finally:
            await pool.close()

    return asyncio.run(run())


def together(*calls, **options):
    return with_pool(lambda pool: asyncio.gather(*(pool.call(*call) for call in calls)), **options)


def test_two_crashes_among_64_calls_fail_alone_and_the_others_are_repeated_at_most_twice(log):
    texts = [f"{'crash' if number in (20, 41) else 'slow'} {number}" for number in range(64)]
    outcomes = together(*((LONG, Hosted.in_a_thread, text) for text in texts))
    died = Failure(Kind.CRASH, "its process died")
    assert outcomes == [died if number in (20, 41) else number for number in range(64)]
    calls = Counter(noted(log, "call"))
    assert max(calls.values()) == 3 and calls.total() <= 64 + 64 + 16
    assert len(noted(log, "daemon")) >= 4
    assert_ended(noted(log, "daemon"))


def test_a_call_that_keeps_the_gil_fails_alone():
    outcomes = together(*((SHORT, Hosted.in_a_thread, text) for text in ("slow 2", "gil", "slow 3")))
    assert outcomes == [2, SHORT.failure, 3]


def test_a_call_that_hangs_is_ended_with_its_subprocesses_and_the_process_lives_on(log):
    ways = ["subprocess", "system", "multiprocessing", "asyncio"]

    async def work(pool):
        before = await pool.call(LONG, Hosted.waiting, 0)
        hanging = asyncio.gather(*(pool.call(Deadline(3, "k"), Hosted.with_subprocesses, how) for how in ways))
        assert [each.kind for each in await hanging] == [Kind.HANG] * 4 and len(noted(log, "child")) == 4
        assert_ended(noted(log, "child"))
        assert await pool.call(LONG, Hosted.waiting, 0) == before
        assert [await pool.call(LONG, Hosted.system, each) for each in ("exit 3", "kill $$")] == [3 << 8, 15]

    with_pool(work)


def test_hangs_use_up_neither_asyncios_threads_nor_a_shared_pool_of_processes():
    async def work(pool):
        calls = [(Hosted.in_the_shared_executor, 2), *[(Hosted.in_asyncios_thread, 600)] * 40]
        assert await asyncio.gather(*(pool.call(SHORT, *call) for call in calls)) == [SHORT.failure] * 41
        assert await pool.call(LONG, Hosted.in_the_shared_executor, 0) == "slept"
        assert await pool.call(LONG, Hosted.in_asyncios_thread, 0) == "slept"

    with_pool(work)


def test_time_for_which_other_calls_block_the_event_loop_counts_against_no_deadline():
    *blocking, spinning, waiting = together(
        *[(SHORT, Hosted.blocking, 0.3)] * 5, (SHORT, Hosted.spinning, False), (SHORT, Hosted.waiting, 0.1)
    )
    assert blocking == [0.3] * 5 and spinning == SHORT.failure and isinstance(waiting, int)


def test_a_call_that_cannot_be_interrupted_costs_its_process_and_no_other_call():
    spinning, waiting = together((SHORT, Hosted.spinning, True), (SHORT, Hosted.waiting, 0.1))
    assert spinning == SHORT.failure and isinstance(waiting, int)


def test_signals_and_forks_work_as_in_plain_python_even_in_a_job_that_blocks_sigterm():
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        calls = [(LONG, method) for method in (Hosted.terminating, Hosted.alarmed, Hosted.crashing_beside_a_fork)]
        statuses, woken, crash = together(*calls, is_serial=True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert statuses == (-signal.SIGTERM, -signal.SIGTERM) and woken == "woken" and crash.kind is Kind.CRASH


def test_code_that_cannot_be_loaded_is_an_outage_with_its_cause():
    (failure,) = together((LONG, Hosted.waiting, 0), build=range)
    assert failure.kind is Kind.OUTAGE and "did not start: TypeError: range expected" in failure.reason


def test_our_exceptions_count_when_a_framework_has_wrapped_them():
    wrapped = RuntimeError("the tool failed")
    wrapped.__cause__ = ExceptionGroup("tasks", [KeyError(), Outage("no database")])
    assert (Failure.of(wrapped).kind, Failure.of(wrapped).reason) == (Kind.OUTAGE, "Outage: no database")
    assert Failure.of(QuotaExceeded("30")).retry_after == 30
    in_a_minute = email.utils.formatdate(time.time() + 60, usegmt=True)
    assert QuotaExceeded(in_a_minute).retry_after == pytest.approx(60, abs=10)
    assert [QuotaExceeded(each).retry_after for each in ("soon", float("nan"), -1)] == [None, None, 0]


def test_urgent_callers_go_first_and_one_that_gives_up_loses_no_permit():
    async def run():
        semaphore, order = PrioritySemaphore(1), []

        async def take(name):
            await semaphore.acquire(name == "urgent")
            order.append(name)
            semaphore.release()

        await semaphore.acquire()
        tasks = [asyncio.create_task(take(name)) for name in ("gives up", "first", "second", "urgent")]
        await asyncio.sleep(0)
        tasks[0].cancel()
        semaphore.release()
        await asyncio.wait(tasks)
        return order

    assert asyncio.run(run()) == ["urgent", "first", "second"]
