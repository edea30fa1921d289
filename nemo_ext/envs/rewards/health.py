"""Notices rewards that mostly fail, that never vary, or that are never used."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from nemo_ext.config.run import Faults
from nemo_ext.core.errors import UserError
from nemo_ext.envs.rewards.scores import AGENT, Scores

log = logging.getLogger(__name__)

_PATIENCE = 5  # batches

type Batch = Sequence[tuple[str, Scores]]  # each group, with its source


def failure_rates(batch: Batch) -> dict[str, float]:
    """The share of each source's answers that have no reward."""
    failed = defaultdict(list)
    for source, scores in batch:
        failed[source].append(np.isnan(scores.total))
    return {source: float(np.concatenate(groups).mean()) for source, groups in failed.items()}


class RewardHealth:
    """Sees every batch of a run."""

    def __init__(self, names: Sequence[str], limits: Faults) -> None:
        self._limits = limits
        self._seen: dict[str, set[float]] = {name: set() for name in names}
        self._bad_batches: Counter[tuple[str, str]] = Counter()  # in a row, by occasion and source
        self._batches = 0

    def check(self, occasion: str, batch: Batch) -> None:
        """Raises if too many of the rewards have failed. `occasion` keeps training and validation apart."""
        self._check_the_whole(batch)
        for source, rate in failure_rates(batch).items():
            limit = self._limits.reward_failures_by_source.get(source, self._limits.reward_failures)
            self._bad_batches[occasion, source] = self._bad_batches[occasion, source] + 1 if rate > limit else 0
            if (count := self._bad_batches[occasion, source]) >= self._limits.reward_failure_steps:
                example = next(scores.failures[0] for own, scores in batch if own == source and scores.failures)
                raise UserError(
                    f"rewards failed on more than {limit:.0%} of the answers from {source}, in {count} batches in a "
                    f"row; for one, {example}. faults.reward_failures_by_source sets that share"
                )
        self._batches += 1
        if self._batches <= _PATIENCE:
            self._look_for_flat_rewards(np.concatenate([scores.values for _, scores in batch]))

    def _check_the_whole(self, batch: Batch) -> None:
        failed = np.concatenate([np.isnan(scores.total) for _, scores in batch])
        if not failed.any():
            return
        has_own_limit = np.concatenate(
            [np.full(len(scores.values), source in self._limits.reward_failures_by_source) for source, scores in batch]
        )
        example = next(scores.failures[0] for _, scores in batch if scores.failures)
        if failed.all() or (failed & ~has_own_limit).mean() > self._limits.reward_failures:
            raise UserError(f"rewards failed on {failed.sum()} of {len(failed)} answers; for one, {example}")
        log.warning("%d answers have no reward and are left out; for one, %s", failed.sum(), example)

    def _look_for_flat_rewards(self, values: np.ndarray) -> None:
        for (name, seen), column in zip(self._seen.items(), values.T, strict=True):
            seen.update(column[~np.isnan(column)].tolist())
            if self._batches == _PATIENCE and len(seen) == 1 and name != "none":
                log.warning("The reward %s has been %g for every answer so far, so it teaches nothing", name, *seen)
            if self._batches == _PATIENCE and not seen and name != AGENT:
                self._warn_of_disuse(name)

    def _warn_of_disuse(self, name: str) -> None:
        if not self._seen.get(AGENT):
            log.warning("The reward %s has scored no answer so far; check the spelling of its sources", name)
        elif name not in ("exact_match", "none"):  # the first is there by default
            log.warning("The reward %s has scored no answer so far, since the agent returns its own", name)
