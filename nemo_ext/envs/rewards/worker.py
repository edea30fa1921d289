"""The process that rewards run in. It answers each call by itself, so that its parent can time each one."""

import asyncio
import inspect
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from nemo_ext.envs.rewards.arguments import Problem, Response
from nemo_ext.envs.rewards.functions import RewardFunction
from nemo_ext.envs.rewards.score import as_score
from nemo_ext.system.child_process import serve_parent

type Outcome = float | str | None  # a score, why there is none, or that the function does not apply

TIMED_OUT = "it took longer than rollout.reward_timeout"


def serve(parent: Connection) -> None:
    """Sends a list of outcomes for each call of a function."""
    settings, timeout = parent.recv()
    functions = {index: RewardFunction(reward) for index, reward in settings.items()}
    parent.send("ready")
    with asyncio.Runner() as runner:  # one loop throughout, for clients that a function keeps
        while True:
            index, problem, responses = parent.recv()
            function = functions[index]
            if function.takes_groups:
                parent.send(_whole_group(function, problem, responses, runner))
            elif function.is_async:
                parent.send(runner.run(_all_at_once(function, problem, responses, timeout)))
            else:
                for response in responses:
                    parent.send([_one_answer(function, problem, response)])


def _one_answer(function: RewardFunction, problem: Problem, response: Response) -> Outcome:
    try:
        return as_score(function(problem, response))
    except Exception as error:
        return repr(error)


async def _all_at_once(
    function: RewardFunction, problem: Problem, responses: Sequence[Response], timeout: float
) -> list[Outcome]:
    async def one(response: Response) -> Outcome:
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                return as_score(await function(problem, response))
        except Exception as error:
            return TIMED_OUT if deadline.expired() else repr(error)

    return await asyncio.gather(*map(one, responses))


def _whole_group(
    function: RewardFunction, problem: Problem, responses: Sequence[Response], runner: asyncio.Runner
) -> list[Outcome]:
    try:
        returned = function.call_on_group(problem, responses)
        results = list(runner.run(returned) if inspect.iscoroutine(returned) else returned)
        if len(results) != len(responses):
            raise ValueError(f"it returned {len(results)} scores for {len(responses)} answers")
    except Exception as error:
        return [repr(error)] * len(responses)
    return list(map(_member_of_group, results))


def _member_of_group(result: Any) -> Outcome:
    try:
        return None if result is None else as_score(result)  # TRL's way to say that a function does not apply
    except (TypeError, ValueError) as error:
        return repr(error)


if __name__ == "__main__":
    serve_parent(serve)
