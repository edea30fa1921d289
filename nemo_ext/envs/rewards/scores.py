"""The table of scores for one group: a row for each response, and a column for each reward function."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nemo_ext.config.run import FailureReward
from nemo_ext.core.failures import CodeCall, Failure
from nemo_ext.envs.rewards.score import ACCURACY_KEYS, details_of

AGENT = "agent"  # the name of the rewards that an agent returns


@dataclass(frozen=True)
class Blame:
    """Who is at fault for each response of a group on which users' code failed. `envs/blame.py` decides that."""

    outage: np.ndarray  # [responses]; whether the response is left out, because an outage touched it
    policy: np.ndarray  # [responses]; whether the response gets `reward`, because the policy caused a failure
    reward: FailureReward


@dataclass(frozen=True)
class Scores:
    """The scores that each reward function gave to each response of one group, with their weights and failures."""

    values: np.ndarray  # [responses, functions], unweighted; NaN where a function failed or does not apply
    applies: np.ndarray  # [responses, functions]; whether the function applies to the response
    weights: np.ndarray  # [functions]
    # The extra metrics that functions reported, by function index and key. Each has a value for each response.
    details: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)
    calls: list[CodeCall] = field(default_factory=list)  # of the rewards, and of any tools, environment or agent
    names: Sequence[str] = ()  # the name of each function
    is_task: Sequence[bool] = ()  # whether each function is a task reward; if this is empty, all are
    prompt_id: str = ""  # for the messages about failures
    blame: Blame | None = None  # None until the group's whole batch has been scored

    def spread_over(self, places: Sequence[int], count: int) -> "Scores":
        """Returns the scores of a group of `count` responses, of which these are the ones at `places`.

        No function applies to the others.
        """

        def spread(rows: np.ndarray, blank: float) -> np.ndarray:
            whole = np.full((count, *rows.shape[1:]), blank, rows.dtype)
            whole[list(places)] = rows
            return whole

        return replace(
            self,
            values=spread(self.values, np.nan),
            applies=spread(self.applies, False),
            details={key: spread(values, np.nan) for key, values in self.details.items()},
            calls=[replace(call, answer=places[call.answer]) for call in self.calls],
        )

    def with_agent_rewards(self, outcomes: Sequence[float | Failure | None]) -> "Scores":
        """Adds the rewards that a user's agent returned, as a first column with a weight of 1.

        `outcomes` has, for each response, the agent's reward, its failure, or None if the recipe's rewards apply.
        """
        details = {(function + 1, key): values for (function, key), values in self.details.items()}
        for place, outcome in enumerate(outcomes):
            for key, value in details_of(outcome).items():
                details.setdefault((0, key), np.full(len(outcomes), np.nan))[place] = value
        return replace(
            self,
            values=np.column_stack([[each if isinstance(each, float) else np.nan for each in outcomes], self.values]),
            applies=np.column_stack([[each is not None for each in outcomes], self.applies]),
            weights=np.array([1, *self.weights]),
            details=details,
            names=[AGENT, *self.names],
            is_task=[True, *self.is_task] if self.is_task else (),
        )

    @property
    def total(self) -> np.ndarray:
        """Each response's reward: the weighted sum of its scores, or NaN if it is left out.

        A response on which users' code failed is left out, unless the policy has been blamed for that.
        """
        sums = (np.where(self.applies, self.values, 0) * self.weights).sum(1)
        sums[~self.applies.any(1)] = np.nan
        if (blame := self.blame) is None:
            sums[[call.answer for call in self.calls if call.failure and not call.was_shown]] = np.nan
            return sums
        sums[blame.outage] = np.nan
        if blame.reward == "lowest":
            sums[blame.policy] = np.nanmin([0, *sums])
        else:
            sums[blame.policy] = np.nan if blame.reward == "skip" else blame.reward
        return sums

    @property
    def trained_values(self) -> np.ndarray:
        """`values`, with each function's worst of 0 and the group's scores for a response that the policy made fail.

        An advantage that reads the scores one function at a time then ranks such a response last, as `total` does.
        """
        if self.blame is None or not self.blame.policy.any():
            return self.values
        signs = np.where(self.weights < 0, -1, 1)
        worst = signs * np.nanmin(signs * self.values[~self.blame.outage], axis=0, initial=0)
        return np.where(self.blame.policy[:, None] & self.applies.any(0), worst, self.values)

    def is_blamed(self, answer: int) -> bool:
        """Whether the response at index `answer` is known to have made the user's code fail."""
        return self.blame is not None and bool(self.blame.policy[answer])

    @property
    def has_outage(self) -> bool:
        """Whether an outage touched any of the responses."""
        return self.blame is not None and bool(self.blame.outage.any())

    @property
    def failures(self) -> list[str]:
        """A message for each failed call."""
        return [message for answer in range(len(self.values)) for message in self.failures_of(answer)]

    def failures_of(self, answer: int) -> list[str]:
        """Returns a message for each failed call on the response at index `answer`, the last call's first."""
        own = [call for call in reversed(self.calls) if call.answer == answer]
        return [f"{call.code} failed on {self.prompt_id}: {call.failure.reason}" for call in own if call.failure]

    @property
    def vary(self) -> bool:
        """Whether the responses that are trained on have different scores from the first task reward."""
        scores = self.trained_values[np.arange(len(self.values)), self._deciding]
        return len(np.unique(scores[~np.isnan(self.total)])) > 1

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
