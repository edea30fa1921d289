"""The negative controls of `benchmarks.learning`: changes to the training data that leave nothing to learn.

The validation data is unchanged. If accuracy still rises above chance, the answers leak, or the metric rewards the
format alone. The first line of each control's docstring is shown in that benchmark's --help.
"""

import json
import random
from pathlib import Path

import PIL.Image


def with_blank_images(recipe, folder):
    """Replaces every training image with a plain grey one.

    The grey image has the size of the first row's. The changed data is written to `folder`, and a recipe that trains on
    it is returned.
    """

    def blank(rows):
        PIL.Image.new("RGB", PIL.Image.open(rows[0]["images"][0]).size, "grey").save(folder / "blank.png")
        for row in rows:
            row["images"] = [str(folder / "blank.png")]

    return _with_changed_rows(recipe, folder, blank)


def with_shuffled_labels(recipe, folder):
    """Shuffles the correct answers among the training rows; for DPO, swaps chosen and rejected in half of the pairs.

    The changed data is written to `folder`, and a recipe that trains on it is returned.
    """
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
    """Lets `change` edit the training rows in place, writes them to `folder`, and returns a recipe that uses them."""
    source = Path(recipe.data.train)
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    for row in rows:
        row["images"] = [str(source.parent / name) for name in row["images"]]
    folder.mkdir(parents=True, exist_ok=True)
    change(rows)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return recipe.changed("data", train=str(folder / "train.jsonl"))
