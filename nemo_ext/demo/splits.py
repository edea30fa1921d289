"""Draws a split of one of the tasks that recipes name as `demo:...`."""

import json
import random
from pathlib import Path

from nemo_ext.demo import colours, corners, counting, fades, fashion
from nemo_ext.system.atomic import committed

SPLITS = {split: task.rows for task in (colours, corners, counting, fades, fashion) for split in task.SPLITS}


def write_split(folder: Path, split: str, seed: int) -> Path:
    """Returns its JSONL file, which is drawn only if it is not already there."""
    path = folder / f"{split}-{seed}" / f"{split}.jsonl"
    if not path.exists():
        with committed(path.parent) as partial:
            rows = SPLITS[split](split, partial, random.Random(f"{split} {seed}"))
            (partial / path.name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
