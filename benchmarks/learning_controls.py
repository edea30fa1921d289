"""The controls of `benchmarks.learning`: changes to the training data that leave nothing to learn.

Validation is left as it is. A control that rises above chance shows a leak, or a measure that rewards the format.
"""

import json
import random
from pathlib import Path

import PIL.Image


def with_blank_images(recipe, folder):
    """Trains on grey pictures, of the true ones' size."""

    def blank(rows):
        PIL.Image.new("RGB", PIL.Image.open(rows[0]["images"][0]).size, "grey").save(folder / "blank.png")
        for row in rows:
            row["images"] = [str(folder / "blank.png")]

    return _with_changed_rows(recipe, folder, blank)


def with_shuffled_labels(recipe, folder):
    """Rewards each row for another row's answer; for DPO, swaps a random half of the pairs."""
    chance = random.Random(recipe.run.seed)

    def shuffle(rows):
        if recipe.algorithm.uses_preference_pairs:
            for row in chance.sample(rows, len(rows) // 2):
                row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
            return
        for row, answer in zip(rows, chance.sample([row["answer"] for row in rows], len(rows)), strict=True):
            row["answer"] = answer

    return _with_changed_rows(recipe, folder, shuffle)


def _with_changed_rows(recipe, folder, change):
    source = Path(recipe.data.train)
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    for row in rows:
        row["images"] = [str(source.parent / name) for name in row["images"]]
    folder.mkdir(parents=True, exist_ok=True)
    change(rows)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return recipe.changed("data", train=str(folder / "train.jsonl"))
