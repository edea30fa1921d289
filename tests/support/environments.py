"""Environments that the tests' recipes name. The process that hosts them imports this module, so it imports little."""

import threading
from types import SimpleNamespace

from nemo_ext.envs.tools import builtin


class Guessing:
    def __init__(self, hint):
        self._hint = hint

    def reset(self, row, images):
        self._secret, self._thread = int(row["answer"]), threading.current_thread()

    def step(self, text):
        assert threading.current_thread() is self._thread
        return self._hint, float(int(text) == self._secret) - 0.25, int(text) == self._secret


class NemoGuessing:
    def __init__(self, config):
        self._hint = config["hint"]

    def step(self, logs, metadata):
        tries, is_right = (
            metadata[0].get("tries", 0) + 1,
            int(logs[0][-1]["content"]) == int(metadata[0]["ground_truth"]),
        )
        assert sum(message["content"] == self._hint for message in logs[0]) == tries - 1
        observations, state = [{"role": "environment", "content": self._hint}], [metadata[0] | {"tries": tries}]
        return SimpleNamespace(
            observations=observations, metadata=state, rewards=[is_right - 0.25], terminateds=[is_right]
        )

    def global_post_process_and_metrics(self, batch):
        return batch, {}


class AlwaysLooking:
    """An environment that zooms and rotates its image after every turn, whatever the policy said.

    A random model writes no tool calls, so tests need this to get images in observations. The image's size changes from
    turn to turn.
    """

    def reset(self, row, images):
        self._picture = images[0]

    def step(self, text):
        edge = 400 + 100 * (len(text) % 5)
        self._picture = builtin.rotate(builtin.zoom(self._picture, 1000, [0, 0, edge, 1000]), 90)
        return ["Closer:", self._picture], 0, False


class Crowded:
    """Rewards the turn "7" with the most instances that have been open at once."""

    alive = most = 0

    def reset(self, row, images):
        Crowded.alive += 1
        Crowded.most = max(Crowded.most, Crowded.alive)

    def step(self, text):
        return "More.", Crowded.most * (text == "7"), text == "7"

    def close(self):
        Crowded.alive -= 1
