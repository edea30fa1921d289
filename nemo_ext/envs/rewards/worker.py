"""The worker process that runs reward functions.

It sends a reply after each call of a function, so that the parent can apply the timeout to each call separately.
"""

import asyncio
import inspect
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from nemo_ext.envs.rewards.arguments import Problem, Response
from nemo_ext.envs.rewards.functions import RewardFunction
from nemo_ext.envs.rewards.score import as_score
from nemo_ext.system.child_process import serve_parent

type Outcome = float | str | None  # a score, the reason for a failure, or None if the function does not apply

TIMED_OUT = "it took longer than rollout.reward_timeout"


def serve(parent: Connection) -> None:
    """Runs the reward worker process: loads the functions, and then scores each group that the parent sends.

    Each reply is a list with, for each response, a score, an error text, or None if the function does not apply. A
    synchronous function that takes one response gets a reply for each response. An async function, or one that takes a
    whole group, gets one reply for the group.
    """
    settings, timeout = parent.recv()
    functions = {index: RewardFunction(reward) for index, reward in settings.items()}
    parent.send("ready")
    with asyncio.Runner() as runner:  # one event loop for all calls, since a function may keep an async client
        while True:
            index, problem, responses = parent.recv()
            function = functions[index]
            if function.takes_groups:
                parent.send(_score_group(function, problem, responses, runner))
            elif function.is_async:
                parent.send(runner.run(_score_concurrently(function, problem, responses, timeout)))
            else:
                for response in responses:
                    parent.send([_score_response(function, problem, response)])


def _score_response(function: RewardFunction, problem: Problem, response: Response) -> Outcome:
    """Calls a synchronous reward function on one response, and returns the score or the error as text."""
    try:
        return as_score(function(problem, response))
    except Exception as error:
        return repr(error)


async def _score_concurrently(
    function: RewardFunction, problem: Problem, responses: Sequence[Response], timeout: float
) -> list[Outcome]:
    """Calls an async reward function on all the responses concurrently, each with its own timeout."""

    async def one(response: Response) -> Outcome:
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                return as_score(await function(problem, response))
        except Exception as error:
            return TIMED_OUT if deadline.expired() else repr(error)

    return await asyncio.gather(*map(one, responses))


def _score_group(
    function: RewardFunction, problem: Problem, responses: Sequence[Response], runner: asyncio.Runner
) -> list[Outcome]:
    """Calls a reward function that takes a whole group. If the call fails, every response gets the error as text."""
    try:
        returned = function.call_on_group(problem, responses)
        results = list(runner.run(returned) if inspect.iscoroutine(returned) else returned)
        if len(results) != len(responses):
            raise ValueError(f"it returned {len(results)} scores for {len(responses)} answers")
    except Exception as error:
        return [repr(error)] * len(responses)
    return list(map(_as_outcome, results))


def _as_outcome(result: Any) -> Outcome:
    """Converts one element of the list that a group reward function returned to a score, an error text or None."""
    try:
        return None if result is None else as_score(result)  # in TRL, None means that the function does not apply
    except (TypeError, ValueError) as error:
        return repr(error)


if __name__ == "__main__":
    serve_parent(serve)
