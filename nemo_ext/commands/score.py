"""`nemo-ext score`: writes the log-probs that the trainer computes for a file of conversations."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.run.setup import open_data, open_model
from nemo_ext.run.workers import start_workers
from nemo_ext.system.files import jsonl_output
from nemo_ext.trainer.micro_batch import Distribution

_ROWS_AT_ONCE = 512


def score(recipe: Recipe, file: Path, out: Path) -> None:
    """Writes each conversation's token ids and log-probs to `out` as JSONL. Tokens that carry no loss get null.

    Every row gets a line, however long it is, so that the output lines up with the input.
    """
    # As SFT, the recipe starts no engines, and its rows are read as whole conversations.
    recipe, model, layout = open_model(recipe.without_a_teacher().changed("algorithm", name="sft", loss=None))
    dataset = open_data(str(file), recipe, model)
    dataset.encode(0)  # finds a mistake in the file before the workers start
    logs = out.with_name(f"{out.name}.logs")  # kept only if something fails
    with (
        jsonl_output(out, ("token_ids", "logprobs"), but_not=file) as lines,
        start_workers(recipe, layout, logs, trains=False) as workers,
    ):
        trainer = workers.trainer
        for indices in itertools.batched(range(len(dataset)), _ROWS_AT_ONCE):
            trajectories = [dataset.encode(index).tokens for index in indices]
            scores = iter(trainer.logprobs([each for each in trajectories if each.target_count], Distribution()))
            for trajectory in trajectories:
                logprobs = np.full(len(trajectory), None)
                if trajectory.target_count:
                    logprobs[trajectory.is_target] = next(scores).tolist()
                line = {"token_ids": trajectory.token_ids.tolist(), "logprobs": logprobs.tolist()}
                print(json.dumps(line), file=lines)
    shutil.rmtree(logs)
