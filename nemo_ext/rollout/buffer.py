"""The source of RL on the policy's own answers: it admits prompts, and hands out their finished groups."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.config.rollout import Rollout
from nemo_ext.config.run import RunSettings
from nemo_ext.core.trajectory import Trajectory, TrajectoryGroup
from nemo_ext.data.encoder import Example
from nemo_ext.inference.interface import Seed
from nemo_ext.rollout.agreement import GapCheck
from nemo_ext.rollout.episode_metrics import EpisodeMetrics
from nemo_ext.rollout.episode_runner import EpisodeRunner, ScoredGroup, with_stored_images
from nemo_ext.rollout.journal import Journal
from nemo_ext.rollout.prompts import Prompts
from nemo_ext.rollout.source import Batch, Metrics, Origin, Source, batch_metrics, sampled_entropy
from nemo_ext.rollout.validation import Validator
from nemo_ext.rollout.version_1_batch import read_version_1_batch
from nemo_ext.system.coroutines import all_of, in_thread
from nemo_ext.trainer.trainer import Trainer

_PROBES, _PROBE_TOKENS = 16, 64


@dataclass(frozen=True)
class BufferParts:
    """What a buffer works with."""

    prompts: Prompts
    runner: EpisodeRunner
    episode_metrics: EpisodeMetrics
    validator: Validator
    gap_check: GapCheck


@dataclass(frozen=True)
class Gathered:
    """All the groups that one step uses up, in the order of their prompts, with the seed of each."""

    answered: list[ScoredGroup]
    seeds: list[Seed]
    metrics: Metrics


class Buffer(Source):
    """A step takes the oldest prompts, whichever finished first, so the order of training does not follow length.

    The two kinds differ in when they admit a prompt.
    """

    def __init__(self, parts: BufferParts, algorithm: AlgorithmSettings, rollout: Rollout, run: RunSettings) -> None:
        self._parts, self._prompts, self._router = parts, parts.prompts, parts.runner.router
        self._algorithm, self._rollout, self._run = algorithm, rollout, run
        self._journal = Journal(rollout.replay_routes)
        self._stored_batch: Batch | None = None  # from a checkpoint of version 1

    async def take(self, step: int) -> Batch:
        self._parts.runner.rewards.hangs.forget()
        self._journal.forget_restored_before(self._oldest_version_for(step))
        if self._stored_batch:
            batch, self._stored_batch = self._stored_batch, None
        else:
            gathered = await self._gather(step)
            batch = await in_thread(self._batch_of, gathered)
            # Only now, since describing a batch may stop the run, which then goes on with these prompts.
            self._prompts.use(len(gathered.answered))
            for seed in gathered.seeds:
                self._journal.close(seed)
            self._release(gathered)
        self.rows_drawn = self._prompts.rows_used
        batch.probes = await self._probes(step, batch.scored)
        self._run_ahead(step)
        # The reward is that of all that was sampled.
        batch.metrics = batch_metrics(batch.groups, self._prompts.dataset) | batch.metrics | self._router.take_metrics()
        return batch

    def learn_from(self, batch: Batch, trainer: Trainer) -> None:
        self._prompts.learn_from(batch, trainer)

    async def validate(self, examples: Sequence[Example]) -> Metrics:
        return await self._parts.validator.validate(examples)

    async def state_dict(self) -> dict[str, Any]:
        state = self._prompts.state_dict() | {"rows_drawn": self.rows_drawn}
        return state | await self._journal.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._prompts.load_state_dict(state)
        self._journal.load_state_dict(state)
        self.rows_drawn = state.get("rows_drawn", 0)
        self._stored_batch = read_version_1_batch(state)

    @abstractmethod
    async def _gather(self, step: int) -> Gathered:
        """Waits for the step's groups."""

    def _release(self, gathered: Gathered) -> None:
        """The step has them for good."""

    def _run_ahead(self, step: int) -> None:
        """The step is about to train."""

    def _oldest_version_for(self, step: int) -> int:
        """A step starts from the weights of the step before, whose tokens have a staleness of 0."""
        return step - 1 - self._rollout.steps_ahead

    def _is_useful(self, answered: ScoredGroup) -> bool:
        """Whether it counts towards a full batch."""
        return answered.varies or not self._algorithm.dynamic_sampling

    async def _draw(self, step: int, count: int) -> list[Example]:
        examples = await self._prompts.draw(step, count)
        if (environments := self._parts.runner.environments) is None:
            return examples
        # Here already, so that the driver lets go of the pixels.
        return await in_thread(lambda: [with_stored_images(example, environments.pool.store) for example in examples])

    async def _answer(self, example: Example, seed: Seed, is_urgent: bool = False) -> ScoredGroup:
        journal = self._journal.open(seed)
        return await self._parts.runner.answer(example, self._algorithm.answers, seed, journal, is_urgent)

    def _batch_of(self, gathered: Gathered) -> Batch:
        """Makes a step's batch from the gathered groups, without those that dynamic sampling or a failed reward rules
        out.
        """
        answered, wanted = gathered.answered, self._algorithm.prompts_per_step
        metrics = gathered.metrics | self._parts.episode_metrics.describe("train", answered)
        metrics |= sampled_entropy([each.group() for each in answered])  # with the groups that are dropped below
        if self._algorithm.name != "spo":
            metrics["train/varied_groups"] = sum(each.varies for each in answered) / len(answered)
        if self._algorithm.dynamic_sampling:
            metrics["train/generated_batches"] = len(answered) / wanted
        useful = [each for each in answered if self._is_useful(each)] or answered
        chosen = [each for each in useful if not np.isnan(each.rewards).all()][:wanted]
        return Batch([each.group() for each in chosen], metrics, Origin.SAMPLED, chosen)

    async def _probes(self, step: int, chosen: Sequence[ScoredGroup]) -> list[TrajectoryGroup]:
        """After a resume every answer may be stale, and say nothing of whether engine and trainer agree."""
        if Origin.SAMPLED in self._parts.gap_check.passed or any(each.oldest_version == step - 1 for each in chosen):
            return []
        sampling = self._parts.runner.rules.sampling_for(min(_PROBE_TOKENS, self._rollout.max_new_tokens))

        async def probe(example: Example) -> TrajectoryGroup:
            turn = await self._router.open_group(is_urgent=True).sample(example.tokens, sampling, Seed.of("probe"))
            return TrajectoryGroup(example.sample.id, [reduce(Trajectory.extended, turn.parts, example.tokens)])

        return await all_of(probe(each.example) for each in chosen[:_PROBES])
