"""Monitors a run's rewards: stops the run if too many fail, and warns of any that never vary or are never used."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from nemo_ext.config.run import Faults
from nemo_ext.core.errors import UserError
from nemo_ext.envs.rewards.scores import AGENT, Scores

log = logging.getLogger(__name__)

_BATCHES_BEFORE_WARNING = 5  # batches to see before warning of a constant or unused reward

type Batch = Sequence[tuple[str, Scores]]  # the data source and the scores of each group


def failure_rates(batch: Batch) -> dict[str, float]:
    """Returns, for each data source in the batch, the fraction of responses whose reward could not be computed."""
    failed = defaultdict(list)
    for source, scores in batch:
        failed[source].append(np.isnan(scores.total))
    return {source: float(np.concatenate(groups).mean()) for source, groups in failed.items()}


class RewardHealth:
    """Checks the scores of every batch of a run for reward functions that fail too often, never vary or never apply."""

    def __init__(self, names: Sequence[str], limits: Faults) -> None:
        self._limits = limits
        self._seen: dict[str, set[float]] = {name: set() for name in names}
        self._bad_batches: Counter[tuple[str, str]] = Counter()  # consecutive, by occasion and source
        self._batches = 0

    def check(self, occasion: str, batch: Batch) -> None:
        """Records a batch's scores, and raises UserError if too many of its rewards failed.

        It also raises if one data source has been above its failure limit for several batches in a row. Those batches
        are counted separately for each `occasion`, which keeps training and validation apart.
        """
        self._check_batch_failures(batch)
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
        if self._batches <= _BATCHES_BEFORE_WARNING:
            self._warn_of_constant_rewards(np.concatenate([scores.values for _, scores in batch]))

    def _check_batch_failures(self, batch: Batch) -> None:
        """Raises UserError if all or too many of the batch's rewards failed, and warns if only a few did.

        Failures from a source that has its own limit do not count towards the batch's limit.
        """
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

    def _warn_of_constant_rewards(self, values: np.ndarray) -> None:
        """Records each reward's values and, after the first few batches, warns of any that is constant or unused."""
        for (name, seen), column in zip(self._seen.items(), values.T, strict=True):
            seen.update(column[~np.isnan(column)].tolist())
            if self._batches == _BATCHES_BEFORE_WARNING and len(seen) == 1 and name != "none":
                log.warning("The reward %s has been %g for every answer so far, so it teaches nothing", name, *seen)
            if self._batches == _BATCHES_BEFORE_WARNING and not seen and name != AGENT:
                self._warn_of_disuse(name)

    def _warn_of_disuse(self, name: str) -> None:
        if not self._seen.get(AGENT):
            log.warning("The reward %s has scored no answer so far; check the spelling of its sources", name)
        elif name not in ("exact_match", "none"):  # exact_match is the default, not the user's choice
            log.warning("The reward %s has scored no answer so far, since the agent returns its own", name)
