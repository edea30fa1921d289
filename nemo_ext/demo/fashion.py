"""A task on real photographs: name the kind of product in a picture from Fashion-MNIST.

The photographs and their labels are Zalando's (Xiao, Rasul and Vollgraf, 2017; MIT licence). They are read from the
four files of the dataset's release, which Debian's package dataset-fashion-mnist installs.
"""

import gzip
import os
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from nemo_ext.core.errors import UserError

# In the order of the dataset's labels. Its "pullover" is called a sweater, since SmolVLM never writes the other word.
CLASSES = ("T-shirt", "trousers", "sweater", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
# SmolVLM favours the first names in the list, so those are the three that are hardest to tell apart.
# The prompt has 129 tokens. On a CPU, vLLM shares blocks of 128, so a group prefills it about once.
QUESTION = (
    "This is a small photograph of one product from a fashion shop. What is in the picture? Choose from shirt, "
    "sweater, coat, dress, trousers, T-shirt, sandal, sneaker, bag and ankle boot.\nAnswer with a single word."
)
SPLITS = {"fashion-train": 960, "fashion-validation": 200}
FOLDER_VARIABLE, _DEBIANS_FOLDER = "FASHION_MNIST", "/usr/share/datasets/fashion-mnist"
_FILES = {"fashion-train": "train", "fashion-validation": "t10k"}
_SIDE = 28
_NAMES = re.compile(r"\b(t[- ]?shirt|trouser|sweater|dress|coat|sandal|shirt|sneaker|bag|boot)(?:e?s)?\b")


def rows(split: str, folder: Path, chance: random.Random) -> Iterator[dict[str, Any]]:
    """Yields the first photographs of each class in turn, saving them in `folder`. Validation's are of the test set.

    Every seed gets the same photographs, so that its accuracy can be compared with another's.
    """
    labels = _read_idx(f"{_FILES[split]}-labels-idx1-ubyte.gz", header_bytes=8)
    photographs = _read_idx(f"{_FILES[split]}-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, _SIDE, _SIDE)
    each = SPLITS[split] // len(CLASSES)
    chosen = [np.flatnonzero(labels == label)[:each] for label in range(len(CLASSES))]
    for number in np.transpose(chosen).flat:
        PIL.Image.fromarray(photographs[number]).save(folder / f"{number}.png")
        yield {"problem": f"<image>{QUESTION}", "images": [f"{number}.png"], "answer": CLASSES[labels[number]]}


def names_the_class(response: str, answer: str) -> float:
    """The task's reward: 1 if the response names the true class and no other, in any wording, case or number."""
    return float(_classes_in(response) == _classes_in(answer))


def dataset_folder() -> Path:
    """The folder with the dataset's files."""
    return Path(os.environ.get(FOLDER_VARIABLE, _DEBIANS_FOLDER))


def _classes_in(text: str) -> set[str]:
    return {re.sub("[- ]", "", name) for name in _NAMES.findall(text.lower())}


def _read_idx(name: str, header_bytes: int) -> np.ndarray:
    path = dataset_folder() / name
    if not path.exists():
        raise UserError(
            f"Fashion-MNIST's {path} is missing. Run `apt-get install dataset-fashion-mnist`, "
            f"or set ${FOLDER_VARIABLE} to a folder with the dataset's four .gz files"
        )
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
