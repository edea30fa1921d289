"""Answers every row of a file, in its order, with the engines kept full."""

import asyncio
import hashlib
import itertools
import logging
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nemo_ext.commands.generating.output import Output, Progress
from nemo_ext.commands.generating.rows import RowWriter, Selection
from nemo_ext.commands.sampling import Sampler
from nemo_ext.config.schema import Recipe
from nemo_ext.core.errors import UserError
from nemo_ext.envs.rewards.scores import Scores
from nemo_ext.inference.interface import Seed
from nemo_ext.rollout.episode_runner import ScoredGroup
from nemo_ext.run.wiring import Generation
from nemo_ext.system.coroutines import cancel, in_thread

log = logging.getLogger(__name__)

_WAVES_IN_FLIGHT = 2  # of as many answers as the engines have slots
_WAVES_UNWRITTEN = 6  # rows are written in order, so those that have ended wait for the longest before them
_REPORTS = 20
_DECIDING_IN_ROLLOUT = set(
    "temperature max_new_tokens max_images max_videos agent agent_options agent_max_replies".split()
)
_DECIDING_IN_TOOLS = set(
    "use dialect describe max_turns max_turn_tokens server_tools environment environment_options".split()
)


def generate(
    recipe: Recipe, checkpoint: Path | None, file: str, out: Path, samples: int, selection: Selection
) -> Progress:
    """Goes on where an earlier call with the same arguments stopped."""
    if out.suffix != ".jsonl":
        raise UserError(f"--out {out} must name a .jsonl file")
    if None not in (selection.min_accuracy, selection.max_accuracy) and not selection.takes(
        selection.min_accuracy or 0
    ):
        raise UserError("--min-accuracy is above --max-accuracy, so no row would be kept")
    job = _Job(Sampler(recipe, checkpoint), file, samples, selection, out)
    with Output(out, job.identity()) as output:
        if output.progress.is_finished:
            log.info("%s is already complete", out)
        else:
            job.run(output)
        return output.progress


class _Job:
    def __init__(self, sampler: Sampler, file: str, samples: int, selection: Selection, out: Path) -> None:
        self._sampler, self._samples, self._selection, self._out = sampler, samples, selection, out
        self._dataset, self._writer = sampler.open_data(file), RowWriter(out, selection)
        self._dataset.check_first_rows()
        self._wave = -(-sampler.slots // samples)  # rows
        self._room, self._reading = asyncio.Semaphore(_WAVES_IN_FLIGHT * self._wave), asyncio.Lock()

    def identity(self) -> dict[str, str]:
        """The layout and the engine are free to change, as when a run resumes."""
        recipe = self._sampler.recipe
        deciding = {
            "the weights": self._sampler.fingerprint(),
            "the file": self._dataset.rows.fingerprint(),
            "--samples": self._samples,
            "what is kept": self._selection,
            "run.seed": recipe.run.seed,
            "rewards": recipe.rewards,
            "a key of data": recipe.data.model_dump(exclude={"train", "validation", "on_bad_row"}),
            "a key of rollout": recipe.rollout.model_dump(include=_DECIDING_IN_ROLLOUT),
            "a key of tools": recipe.tools.model_dump(include=_DECIDING_IN_TOOLS),
        }
        return {name: hashlib.sha256(repr(value).encode()).hexdigest() for name, value in deciding.items()}

    def run(self, output: Output) -> None:
        if output.progress.rows:
            log.info("Going on after row %d of %d", output.progress.rows, len(self._dataset))
        logs = self._out.with_name(f"{self._out.name}.logs")
        self._sampler.run(lambda generation: self._answer_all(generation, output), logs)
        output.progress.is_finished = True
        output.append([])

    async def _answer_all(self, generation: Generation, output: Output) -> None:
        batch_rows = self._sampler.recipe.algorithm.prompts_per_step
        ahead = max(_WAVES_UNWRITTEN * self._wave, batch_rows)
        indices = iter(range(output.progress.rows, len(self._dataset)))
        tasks: deque[asyncio.Task[ScoredGroup | None]] = deque()
        before: list[ScoredGroup] = []
        try:
            while output.progress.rows < len(self._dataset):
                for index in itertools.islice(indices, ahead - len(tasks)):
                    tasks.append(asyncio.create_task(self._answer(generation, index)))
                batch = [await tasks.popleft() for _ in range(min(batch_rows, len(tasks)))]
                if answered := [each for each in batch if each]:
                    self._require_working_rewards([*before, *answered])
                    before = answered
                    generation.runner.rewards.hangs.forget()
                await in_thread(self._write, output, answered, len(batch))
        finally:
            await cancel(tasks)

    async def _answer(self, generation: Generation, index: int) -> ScoredGroup | None:
        async with self._room:
            async with self._reading:
                example = await in_thread(self._dataset.example, index)
            if example is None:
                return None
            seed = Seed.of(self._sampler.recipe.run.seed, "generate", index)
            return await generation.runner.answer(example, self._samples, seed)

    def _require_working_rewards(self, answered: Sequence[ScoredGroup]) -> None:
        """Over two batches, so that a short last one is not judged alone."""
        faults = self._sampler.recipe.faults
        by_limit: dict[float, list[Scores]] = {}
        for each in answered:
            limit = faults.reward_failures_by_source.get(each.example.sample.source, faults.reward_failures)
            by_limit.setdefault(limit, []).append(each.scores)
        for limit, groups in by_limit.items():
            failed = np.isnan(np.concatenate([scores.total for scores in groups]))
            if failed.mean() > limit:
                example = next(scores.failures[0] for scores in groups if scores.failures)
                raise UserError(
                    f"rewards failed on {failed.sum()} of the last {len(failed)} answers; for one, {example}. The same "
                    "command goes on from there, and with faults.reward_failures=1 writes such answers without a reward"
                )

    def _write(self, output: Output, answered: Sequence[ScoredGroup], rows: int) -> None:
        lines = [line for each in answered for line in self._writer.lines(each)]
        progress, total = output.progress, len(self._dataset)
        for each in answered:
            progress.answers += len(each.rewards)
            progress.failed += int(np.isnan(each.rewards).sum())
            progress.reward_sum += float(np.nansum(each.rewards))
        progress.rows += rows
        progress.unusable += rows - len(answered)
        output.append(lines)
        if progress.rows * _REPORTS // total > (progress.rows - rows) * _REPORTS // total:
            log.info("Answered %d of %d rows", progress.rows, total)
