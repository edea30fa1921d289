"""The process that rewards run in. It answers each call by itself, so that its parent can time each one."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from nemo_ext.rewards.functions import Problem, Response, RewardFunction, as_score

type Outcome = float | str  # a score, or why there is none


def serve(parent: Connection) -> None:
    settings, timeout = parent.recv()
    functions = [RewardFunction(reward) for reward in settings]
    parent.send("ready")
    with asyncio.Runner() as runner:  # one loop throughout, for clients that a function keeps
        while True:
            index, problem, responses = parent.recv()
            function = functions[index]
            if function.is_async:
                for outcome in runner.run(_all_at_once(function, problem, responses, timeout)):
                    parent.send(outcome)
                continue
            for response in responses:
                try:
                    outcome = as_score(function(problem, response))
                except Exception as error:
                    outcome = repr(error)
                parent.send(outcome)


async def _all_at_once(
    function: RewardFunction, problem: Problem, responses: Sequence[Response], timeout: float
) -> list[Outcome]:
    async def one(response: Response) -> Outcome:
        try:
            return as_score(await asyncio.wait_for(function(problem, response), timeout))
        except Exception as error:
            return repr(error)

    return await asyncio.gather(*map(one, responses))


def _end_with(parent: int) -> None:
    """A reward that never returns would otherwise outlive a driver that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
