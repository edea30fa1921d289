"""Scores a model or a checkpoint on a recipe's held-out rows."""

import asyncio
import itertools
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nemo_ext.algorithms.statistics import pass_at, wilson_interval
from nemo_ext.config.schema import Recipe
from nemo_ext.config.tools import Tools
from nemo_ext.data.dataset import Example
from nemo_ext.errors import UserError
from nemo_ext.models.folders import ADAPTER_CONFIG
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.rollout.answering import Answered
from nemo_ext.run.checkpoints.integrity import whole_state
from nemo_ext.run.checkpoints.store import MODEL_FOLDER, TENSORS, State, find_checkpoint, list_checkpoints
from nemo_ext.run.setup import checked_tools, open_data, open_model, open_rewards
from nemo_ext.run.wiring import Generation, wire_generation
from nemo_ext.run.workers import start_workers

log = logging.getLogger(__name__)


def choose_weights(recipe: Recipe, given: Path | None) -> tuple[Recipe, Path | None]:
    """A Hugging Face folder becomes the recipe's model. A checkpoint is returned, to be loaded over that."""
    if given is None:
        run = Path(recipe.run.dir).expanduser()
        if (run / "hf").exists() and Path(recipe.model.path).expanduser().resolve() != (run / "hf").resolve():
            log.info("Scoring model.path. For what was trained from it, add --checkpoint %s", run)
        return recipe, None
    for folder in (given,) if list_checkpoints(given) else (given, given / "hf"):
        if (folder / "config.json").exists() or (folder / ADAPTER_CONFIG).exists():
            return recipe.changed("model", path=str(folder)), None
    checkpoint = find_checkpoint(given).absolute()
    return recipe.changed("model", lora=whole_state(checkpoint, hasher=None).lora), checkpoint


def evaluate(recipe: Recipe, checkpoint: Path | None, out: Path, tools: bool) -> dict[str, Any]:
    """Writes every answer to `out`, and returns the summary."""
    if not recipe.data.validation:
        raise UserError("data.validation is required: it names the rows to score")
    if out.exists():
        raise UserError(f"{out} already exists; choose another --out")
    if recipe.validation.samples > 1 and not recipe.validation.temperature:
        raise UserError("validation.samples above 1 needs validation.temperature above 0, or all answers are the same")
    if recipe.tools.environment and not tools:
        raise UserError("--no-tools does not apply to tools.environment, without which there is no task")
    sources, recipe = recipe.data.validation, recipe.without_a_teacher()
    recipe = recipe.changed("algorithm", name="grpo", loss=None).changed(
        "data", trajectories=None
    )  # an SFT recipe samples too
    recipe, model, layout = open_model(recipe if tools else recipe.model_copy(update={"tools": Tools()}))
    if checkpoint and Pretrained(checkpoint / MODEL_FOLDER).tensor_shapes != model.tensor_shapes:
        raise UserError(f"{checkpoint} is not a checkpoint of the model at model.path")
    if checkpoint:
        State.read(checkpoint).require_base(WeightFiles(model, recipe.model.expert_layout), model.folder)
    rewards = open_rewards(recipe)
    rewards.check()
    checked_tools(recipe.tools).check()
    examples = open_data(sources, recipe, model, rewards).first_examples(recipe.validation.max_rows)

    logs = out.with_name(f"{out.name}.logs")  # kept only if something fails
    with start_workers(recipe, layout, logs, trains=False) as workers, rewards:
        if checkpoint:
            workers.trainer.load(checkpoint / TENSORS, whole_state(checkpoint, workers.trainer.hash_files).step)
        generation = wire_generation(recipe, workers, rewards)
        answered = asyncio.run(_examine(generation, examples))
    with out.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for each in answered for line in _lines(each, rewards.names))
    shutil.rmtree(logs)
    details = {
        name.removeprefix("eval/"): value for name, value in generation.describer.describe("eval", answered).items()
    }
    summary = _summary(answered, generation.validator.accuracies(answered))
    return {"weights": str(checkpoint or model.folder)} | summary | {"details": details, "answers": str(out)}


async def _examine(generation: Generation, examples: list[Example]) -> list[Answered]:
    async with generation.weights:
        await generation.weights.publish()
        return await generation.validator.examine(examples)


def _summary(answered: list[Answered], accuracies: np.ndarray | None) -> dict[str, Any]:
    """The interval is the accuracy's, or else the score's. pass@k needs answers that are either right or wrong."""
    scores = np.nan_to_num(np.stack([each.scores.first for each in answered]))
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


def _lines(answered: Answered, names: list[str]) -> Iterator[dict[str, Any]]:
    sample = answered.example.sample
    for index, episode in enumerate(answered.episodes):
        response = episode.response()
        yield {
            "row": sample.id,
            "sample": index,
            "answer": sample.answer,
            "response": response.text,
            "scores": answered.scores.by_name(index, names),
            "truncated": response.truncated,
            "messages": [*sample.as_text(), *response.messages],
            "tool_calls": response.tool_calls,
        }
