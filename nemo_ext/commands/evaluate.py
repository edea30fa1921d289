"""Scores models or checkpoints on held-out rows, and compares them row by row."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nemo_ext.algorithms.statistics import paired_interval, pass_at, wilson_interval
from nemo_ext.commands.sampling import Sampler
from nemo_ext.config.data import Sources
from nemo_ext.config.schema import Recipe
from nemo_ext.config.tools import Tools
from nemo_ext.core.errors import UserError
from nemo_ext.data.encoder import Example
from nemo_ext.rollout.episode_runner import ScoredGroup
from nemo_ext.rollout.validation import with_a_verdict
from nemo_ext.run.wiring import Generation

type Weights = tuple[Recipe, Path | None]  # as `choose_weights` gives them


@dataclass(frozen=True)
class Evaluation:
    """One model on one file."""

    summary: dict[str, Any]
    scores: dict[str, float]  # each row's mean, by its name
    accuracies: dict[str, float] | None


def evaluate(
    models: Sequence[Weights], files: Sequence[Sources], outs: Sequence[Sequence[Path]], tools: bool
) -> list[list[Evaluation]]:
    """Every model on every file. The result, and `outs` for the answers, are by model and then by file."""
    if taken := [out for own in outs for out in own if out.exists()]:
        raise UserError(f"{taken[0]} already exists; choose another --out")
    samplers = [Sampler(_checked(recipe, tools), checkpoint) for recipe, checkpoint in models]
    results = []
    for sampler, own in zip(samplers, outs, strict=True):
        rows = [sampler.open_data(each).first_examples(sampler.recipe.validation.max_rows) for each in files]
        logs = own[0].with_name(f"{own[0].name}.logs")
        results.append(sampler.run(partial(_examine, sampler.weights, rows, own), logs))
    return results


def difference(first: Evaluation, second: Evaluation) -> dict[str, Any]:
    """The second less the first, on the rows that both have answered. A hard row is hard for both, and cancels."""
    measure, before, after = "score", first.scores, second.scores
    if first.accuracies is not None and second.accuracies is not None:
        measure, before, after = "accuracy", first.accuracies, second.accuracies
    if not (pairs := [(value, after[row]) for row, value in before.items() if row in after]):
        raise UserError(f"{first.summary['weights']} and {second.summary['weights']} could answer no row in common")
    values = np.array(pairs)
    differences, span = values[:, 1] - values[:, 0], max(values.max(), 1) - min(values.min(), 0)
    return {
        "from": first.summary["weights"],
        "to": second.summary["weights"],
        "measure": measure,
        "rows": len(differences),
        "difference": float(differences.mean()),
        "interval": list(paired_interval(differences, float(span))),
        "better": int((differences > 0).sum()),
        "worse": int((differences < 0).sum()),
    }


def _checked(recipe: Recipe, tools: bool) -> Recipe:
    if recipe.validation.samples > 1 and not recipe.validation.temperature:
        raise UserError("validation.samples above 1 needs validation.temperature above 0, or all answers are the same")
    if recipe.tools.environment and not tools:
        raise UserError("--no-tools does not apply to tools.environment, without which there is no task")
    if recipe.rollout.agent and not tools:
        raise UserError("--no-tools does not apply to an agent; rollout.agent=null has the model answer alone")
    return recipe if tools else recipe.model_copy(update={"tools": Tools()})


async def _examine(
    weights: Path, files: Sequence[list[Example]], outs: Sequence[Path], generation: Generation
) -> list[Evaluation]:
    evaluations = []
    for examples, out in zip(files, outs, strict=True):
        answered = await generation.validator.examine(examples)
        with out.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for each in answered for line in _lines(each))
        described = generation.episode_metrics.describe("eval", answered)
        details = {name.removeprefix("eval/"): value for name, value in described.items()}
        answered = with_a_verdict(answered)
        scores = np.nan_to_num(np.stack([each.scores.first for each in answered]))
        accuracies = generation.validator.accuracies(answered)
        summary = {"weights": str(weights)} | _summary(scores, accuracies) | {"details": details, "answers": str(out)}
        by_row = None if accuracies is None else _by_row(answered, accuracies)
        evaluations.append(Evaluation(summary, _by_row(answered, scores), by_row))
    return evaluations


def _by_row(answered: Sequence[ScoredGroup], values: np.ndarray) -> dict[str, float]:
    return dict(zip((each.example.sample.id for each in answered), values.mean(1).tolist(), strict=True))


def _summary(scores: np.ndarray, accuracies: np.ndarray | None) -> dict[str, Any]:
    """The interval is the accuracy's, or else the score's. pass@k needs answers that are either right or wrong."""
    measured = scores if accuracies is None else accuracies
    rows, samples = scores.shape
    powers = itertools.takewhile(lambda k: k < samples, (2**power for power in itertools.count()))
    low, high = min(measured.min(), 0), max(measured.max(), 1)
    interval = wilson_interval((measured.mean() - low) / (high - low), rows)
    is_right_or_wrong = np.isin(measured, (0, 1)).all()
    return {
        "rows": rows,
        "samples": samples,
        "score": float(scores.mean()),
        "accuracy": None if accuracies is None else float(accuracies.mean()),
        "interval": [float(low + (high - low) * end) for end in interval],
        "pass_at": {k: pass_at(k, measured == 1) for k in (*powers, samples)} if is_right_or_wrong else {},
    }


def _lines(answered: ScoredGroup) -> Iterator[dict[str, Any]]:
    sample = answered.example.sample
    for index, episode in enumerate(answered.episodes):
        response = episode.response()
        yield {
            "row": sample.id,
            "sample": index,
            "answer": sample.answer,
            "response": response.text,
            "scores": answered.scores.by_name(index, list(answered.scores.names)),
            "truncated": response.truncated,
            "messages": [*sample.as_text(), *response.messages],
            "tool_calls": response.tool_calls,
        }
