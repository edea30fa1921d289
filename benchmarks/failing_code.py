"""Measures how rewards are scored when they hang, wait or meet a quota, and what a crash costs the calls beside it.

Usage: python -m benchmarks.failing_code [hangs] [waiting] [quota] [crash]
"""

import asyncio
import random
import sys
import time

import numpy as np

from nemo_ext.config.rewards import Reward
from nemo_ext.config.rollout import Rollout
from nemo_ext.envs.rewards.arguments import Problem, Response
from nemo_ext.envs.rewards.pool import Rewards
from nemo_ext.system.user_process.parent import Deadline
from nemo_ext.system.user_process.pool import UserPool
from tests.support import unruly
from tests.support.judge_server import JudgeServer

GROUP_SIZE = 8


def score(reward, texts, **settings):
    """Scores the texts in groups, and returns which of them got a score and the seconds taken, start-up included."""
    start = time.perf_counter()
    with Rewards([reward], Rollout(**settings)) as rewards:
        groups = [
            rewards.submit(
                Problem(str(first), "data", "1", {}, [], 8),
                [Response(text, 1, False) for text in texts[first : first + GROUP_SIZE]],
            )
            for first in range(0, len(texts), GROUP_SIZE)
        ]
        is_scored = ~np.isnan(np.concatenate([group.result().total for group in groups]))
    return is_scored, time.perf_counter() - start


def hangs():
    """Scores 2,560 answers, of which 3% hang, with 16 workers and the default timeout."""
    chance = random.Random(0)
    is_sound = np.array([chance.random() >= 0.03 for _ in range(2560)])
    texts = ["sound" if each else "hang" for each in is_sound]
    is_scored, seconds = score(Reward(function=f"{unruly.__name__}:plain"), texts, reward_workers=16)
    return f"{is_scored[is_sound].sum()} of {is_sound.sum()} sound answers scored in {seconds:.0f} s"


def waiting():
    """Scores 2,560 answers with an async reward that waits for one second."""
    is_scored, seconds = score(Reward(function=f"{unruly.__name__}:coroutine"), ["second"] * 2560)
    return f"{is_scored.sum()} of 2560 answers scored in {seconds:.1f} s"


def quota():
    """Scores 600 answers with a judge that allows 200 requests a minute."""
    with JudgeServer(quota=(200, 60)) as server:
        judge = Reward(function="judge", options={"base_url": server.url, "model": "judge", "rubric": "Be fair."})
        is_scored, seconds = score(judge, [str(number) for number in range(600)])
    return f"{is_scored.sum()} of 600 answers scored in {seconds:.0f} s, with {len(server.requests)} requests"


def crash():
    """Makes 16 calls of one second at once, beside one that crashes their process."""

    async def run():
        pool, deadline = UserPool("the benchmark", unruly.Hosted, 1), Deadline(60, "the timeout")
        start = time.perf_counter()
        calls = (pool.call(deadline, unruly.Hosted.in_a_thread, text) for text in [*["second"] * 16, "crash"])
        results, seconds = await asyncio.gather(*calls), time.perf_counter() - start
        await pool.close()
        return f"{results.count(1)} of 16 sound calls answered in {seconds:.1f} s"

    return asyncio.run(run())


def main():
    """Runs the measurements that the command line names, or else all of them."""
    measurements = {each.__name__: each for each in (hangs, waiting, quota, crash)}
    for name in sys.argv[1:] or measurements:
        print(f"{name}: {measurements[name]()}", flush=True)


if __name__ == "__main__":
    main()
