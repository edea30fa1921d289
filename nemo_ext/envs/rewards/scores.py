"""The scores of one group's answers, by function."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nemo_ext.envs.rewards.score import ACCURACY_KEYS, details_of

JUDGE = "judge"
AGENT = "agent"  # the name of the rewards that an agent returns


@dataclass(frozen=True)
class Scores:
    """The arrays are [answers, functions], but for the weights."""

    values: np.ndarray  # before weighting; NaN where a function failed, or does not apply
    applies: np.ndarray
    weights: np.ndarray
    details: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)  # [answers], by function and key
    failures: list[str] = field(default_factory=list)
    names: Sequence[str] = ()  # the functions'

    @classmethod
    def with_the_agents(cls, outcomes: Sequence[float | str | None], others: "Scores") -> "Scores":
        """The agent comes first. It has for each answer a score, or why there is none.

        `others` are those of the answers whose outcome is None.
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
        return replace(scores, failures=failures + others.failures, names=[AGENT, *others.names])

    @property
    def total(self) -> np.ndarray:
        """Each answer's reward: the weighted sum, or NaN if any part of it failed."""
        sums = (np.where(self.applies, self.values, 0) * self.weights).sum(1)
        return np.where(self.applies.any(1), sums, np.nan)

    @property
    def lacks_a_verdict(self) -> bool:
        """Whether a judge that decides an answer's accuracy has failed, which says nothing about the answer."""
        deciding = self.applies.argmax(1)[np.isnan(self.first)]
        return any(re.fullmatch(rf"{JUDGE}(_\d+)?", self.names[function]) for function in deciding if self.names)

    @property
    def most(self) -> np.ndarray:
        """The most that the weights allow each answer, for functions that score up to 1."""
        return (self.applies * self.weights.clip(min=0)).sum(1)

    @property
    def first(self) -> np.ndarray:
        """Each answer's score from the first function that applies to it."""
        return self.values[np.arange(len(self.values)), self.applies.argmax(1)]

    @property
    def accuracy(self) -> np.ndarray:
        """That function's `acc` where it gives one, and else its score. A failure counts as wrong."""
        accuracy, first = self.first, self.applies.argmax(1)
        for (function, key), values in self.details.items():
            if key in ACCURACY_KEYS:
                accuracy = np.where((first == function) & ~np.isnan(values), values, accuracy)
        return np.nan_to_num(accuracy)

    def by_name(self, answer: int, names: list[str]) -> dict[str, float | None]:
        """One answer's scores for a JSON file: null where a function failed, and nothing where it does not apply."""
        columns = zip(names, self.values[answer].tolist(), self.applies[answer], strict=True)
        return {name: None if np.isnan(score) else score for name, score, applies in columns if applies}

    def details_by_name(self, names: list[str]) -> dict[str, np.ndarray]:
        """The further figures, as NAME/KEY."""
        return {f"{names[function]}/{key}": values for (function, key), values in self.details.items()}
