"""`nemo-ext score`: writes the log-probs that the trainer computes for a file of conversations."""

import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.core.trajectory import Trajectory
from nemo_ext.run.setup import open_data, open_model
from nemo_ext.run.workers import start_workers
from nemo_ext.system.files import jsonl_output
from nemo_ext.trainer.micro_batch import Distribution

_ROWS_AT_ONCE = 512
_EARLIER = "earlier_branches"  # the key for turns that the chat template rewrites once others follow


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
        jsonl_output(out, ("token_ids", "logprobs"), but_not=file, optional=(_EARLIER,)) as lines,
        start_workers(recipe, layout, logs, trains=False) as workers,
    ):
        trainer = workers.trainer
        for indices in itertools.batched(range(len(dataset)), _ROWS_AT_ONCE):
            rows = [dataset.encode(index).branches for index in indices]
            trained = [branch for branches in rows for branch in branches if branch.target_count]
            scores = iter(trainer.logprobs(trained, Distribution()))
            for branches in rows:
                *earlier, last = (_scored(branch, scores) for branch in branches)
                print(json.dumps(last | ({_EARLIER: earlier} if earlier else {})), file=lines)
    shutil.rmtree(logs)


def _scored(branch: Trajectory, scores: Iterator[np.ndarray]) -> dict[str, Any]:
    """Returns a sequence's token ids and log-probs. If it has targets, theirs are the next array in `scores`."""
    logprobs = np.full(len(branch), None)
    if branch.target_count:
        logprobs[branch.is_target] = next(scores).tolist()
    return {"token_ids": branch.token_ids.tolist(), "logprobs": logprobs.tolist()}
