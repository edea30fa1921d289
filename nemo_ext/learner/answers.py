"""The episodes that a `Learner` has sampled, as its user holds them."""

import math
from collections.abc import Sequence
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.data.encoder import Example
from nemo_ext.envs.agents.function import AgentFailure
from nemo_ext.rollout.episode import Played
from nemo_ext.rollout.episode_runner import group_of


class Answer:
    """One episode. It is trained on once its `reward` is set: by you, by `Learner.score`, or by the recipe's agent."""

    def __init__(self, played: Played, example: Example | None = None) -> None:
        self._played, self._example = played, example
        outcome = played.outcome
        self.reward: float | None = outcome if isinstance(outcome, float) else None
        self.scores: dict[str, float | None] = {}  # by reward function, once `Learner.score` has seen it
        self.failure = outcome.reason if isinstance(outcome, AgentFailure) else None  # why it has no reward

    @property
    def text(self) -> str:
        """What rewards judge: the last turn, or what was given to the terminate tool."""
        return self._played.response().text

    @property
    def messages(self) -> list[dict[str, str]]:
        """All that followed the prompt, as text."""
        return self._played.response().turns

    @property
    def truncated(self) -> bool:
        """Whether a limit ended it."""
        return bool(self._played.truncated)

    @property
    def row(self) -> dict[str, Any] | None:
        """The row that it answers. None for an outside program's episode."""
        return self._example.sample.row if self._example else None

    def __repr__(self) -> str:
        return f"Answer(text={self.text!r:.80}, reward={self.reward})"


class OutsideEpisode(Answer):
    """An episode that some other program plays through the endpoint. Its key works until its `with` block ends."""

    def __init__(self, played: Played, base_url: str, api_key: str, model: str) -> None:
        super().__init__(played)
        self.base_url, self.api_key, self.model = base_url, api_key, model
        self.is_open = True


def as_group(answers: Sequence[Answer], name: str) -> TrajectoryGroup | None:
    """Those that failed are left out, as in a run. None if that leaves nothing."""
    kept = [answer for answer in answers if answer.reward is not None or not answer.failure]
    rewards = []
    for answer in kept:
        if isinstance(answer, OutsideEpisode) and answer.is_open:
            raise UserError("an episode is still open; leave its `with` block first")
        if not answer._played.turns:
            raise UserError("an episode has had no reply from the endpoint, so it has nothing to train on")
        if answer.reward is None or not math.isfinite(answer.reward):
            raise UserError(f"an answer's reward is {answer.reward}; set it to a number, or call score")
        rewards.append(float(answer.reward))
    if not kept:
        return None
    functions = dict.fromkeys(function for answer in kept for function in answer.scores)
    scores = {function: [_or_nan(answer.scores.get(function)) for answer in kept] for function in functions}
    return group_of(name, [answer._played for answer in kept], rewards, kept[0].row or {}, scores)


def _or_nan(score: float | None) -> float:
    return math.nan if score is None else score
