"""The table of scores for one group: a row for each response, and a column for each reward function."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nemo_ext.envs.rewards.score import ACCURACY_KEYS, details_of

JUDGE = "judge"
AGENT = "agent"  # the name of the rewards that an agent returns


@dataclass(frozen=True)
class Scores:
    """The scores that each reward function gave to each response of one group, with their weights and failures."""

    values: np.ndarray  # [responses, functions], unweighted; NaN where a function failed or does not apply
    applies: np.ndarray  # [responses, functions]; whether the function applies to the response
    weights: np.ndarray  # [functions]
    # The extra metrics that functions reported, by function index and key. Each has a value for each response.
    details: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # an error message for each failure
    names: Sequence[str] = ()  # the name of each function
    is_task: Sequence[bool] = ()  # whether each function is a task reward; if this is empty, all are

    @classmethod
    def with_agent_rewards(cls, outcomes: Sequence[float | str | None], others: "Scores") -> "Scores":
        """Merges the rewards that a user's agent returned with the scores from the recipe's reward functions.

        `outcomes` has, for each response, the agent's reward, the reason why it failed, or None if it left the scoring
        to the recipe. `others` holds the scores of the responses whose outcome is None. The agent becomes the first
        column, with a weight of 1.
        """
        rest = [place for place, outcome in enumerate(outcomes) if outcome is None]
        shape = len(outcomes), 1 + len(others.weights)
        scores = cls(np.full(shape, np.nan), np.zeros(shape, bool), np.array([1, *others.weights]))
        scores.values[rest, 1:], scores.applies[rest, 1:] = others.values, others.applies
        for (function, key), values in others.details.items():
            scores.details.setdefault((function + 1, key), np.full(len(outcomes), np.nan))[rest] = values
        for place, outcome in enumerate(outcomes):
            scores.applies[place, 0] = outcome is not None
            if isinstance(outcome, float):
                scores.values[place, 0] = outcome
            for key, value in details_of(outcome).items():
                scores.details.setdefault((0, key), np.full(len(outcomes), np.nan))[place] = value
        failures = [outcome for outcome in outcomes if isinstance(outcome, str)]
        is_task = [True, *others.is_task] if others.is_task else ()
        return replace(scores, failures=failures + others.failures, names=[AGENT, *others.names], is_task=is_task)

    @property
    def total(self) -> np.ndarray:
        """Each response's reward: the weighted sum of its scores, or NaN if a function failed or none applies."""
        sums = (np.where(self.applies, self.values, 0) * self.weights).sum(1)
        return np.where(self.applies.any(1), sums, np.nan)

    @property
    def has_judge_failure(self) -> bool:
        """Whether an LLM judge failed on a response whose accuracy it decides.

        Such a failure says nothing about the response, so validation leaves the group out and does not count it wrong.
        """
        deciding = self._deciding[np.isnan(self.first)]
        return any(re.fullmatch(rf"{JUDGE}(_\d+)?", self.names[function]) for function in deciding if self.names)

    @property
    def most(self) -> np.ndarray:
        """The highest reward that each response could get, assuming that every function scores from 0 to 1."""
        return (self.applies * self.weights.clip(min=0)).sum(1)

    @property
    def _task_applies(self) -> np.ndarray:
        """[responses, functions]; whether the function is a task reward that applies to the response."""
        return self.applies & np.array(self.is_task or True)

    @property
    def _deciding(self) -> np.ndarray:
        """For each response, the index of the first task reward that applies to it, or else of the first function."""
        return np.where(self._task_applies.any(1), self._task_applies.argmax(1), self.applies.argmax(1))

    @property
    def first(self) -> np.ndarray:
        """Each response's unweighted score from the first task reward that applies to it.

        Without a task reward, it is that of the first function that applies.
        """
        return self.values[np.arange(len(self.values)), self._deciding]

    @property
    def has_accuracy(self) -> bool:
        """Whether a task reward applies to any of the responses, so that they have an accuracy."""
        return bool(self._task_applies.any())

    @property
    def accuracy(self) -> np.ndarray:
        """Each response's accuracy, according to the first task reward that applies to it.

        That is the function's extra metric `acc` or `accuracy` if it reports one, and else its score. A failure counts
        as 0, and so does a response that every task reward passes over. All are NaN unless `has_accuracy`.
        """
        if not self.has_accuracy:
            return np.full(len(self.values), np.nan)
        accuracy, first = self.first, self._deciding
        for (function, key), values in self.details.items():
            if key in ACCURACY_KEYS:
                accuracy = np.where((first == function) & ~np.isnan(values), values, accuracy)
        return np.where(self._task_applies.any(1), np.nan_to_num(accuracy), 0.0)

    def by_name(self, answer: int, names: list[str]) -> dict[str, float | None]:
        """Returns the scores of the response at index `answer` by function name, for writing to a JSON file.

        A function that failed has None, and one that does not apply is left out.
        """
        columns = zip(names, self.values[answer].tolist(), self.applies[answer], strict=True)
        return {name: None if np.isnan(score) else score for name, score, applies in columns if applies}

    def details_by_name(self, names: list[str]) -> dict[str, np.ndarray]:
        """Returns the extra metrics that the reward functions reported for each response, keyed as NAME/KEY."""
        return {f"{names[function]}/{key}": values for (function, key), values in self.details.items()}
