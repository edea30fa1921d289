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

# The class names, in the order of the dataset's labels. The dataset's "pullover" is called "sweater" here, since
# SmolVLM never writes "pullover".
CLASSES = ("T-shirt", "trousers", "sweater", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
# SmolVLM favours the first names in the list, so those are the three that are hardest to tell apart.
# The prompt has 129 tokens. On a CPU, vLLM caches prefixes in blocks of 128, so a group prefills it about once.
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
    """Yields the dataset rows of one split of the Fashion-MNIST task, and saves their photographs in `folder`.

    The rows are the first photographs of each class, cycling through the classes. Validation uses the dataset's test
    set. Every seed gets the same photographs, so that accuracies can be compared across seeds.
    """
    labels = _read_idx(f"{_FILES[split]}-labels-idx1-ubyte.gz", header_bytes=8)
    photographs = _read_idx(f"{_FILES[split]}-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, _SIDE, _SIDE)
    each = SPLITS[split] // len(CLASSES)
    chosen = [np.flatnonzero(labels == label)[:each] for label in range(len(CLASSES))]
    for number in np.transpose(chosen).flat:
        PIL.Image.fromarray(photographs[number]).save(folder / f"{number}.png")
        yield {"problem": f"<image>{QUESTION}", "images": [f"{number}.png"], "answer": CLASSES[labels[number]]}


def names_the_class(response: str, answer: str) -> float:
    """The reward for the Fashion-MNIST task: 1 if the response names the true class and no other, and otherwise 0.

    The name may be anywhere in the response, in upper or lower case, and singular or plural.
    """
    return float(_classes_in(response) == _classes_in(answer))


def dataset_folder() -> Path:
    """Returns the folder of Fashion-MNIST's files: `$FASHION_MNIST` if that is set, and otherwise Debian's."""
    return Path(os.environ.get(FOLDER_VARIABLE, _DEBIANS_FOLDER))


def _classes_in(text: str) -> set[str]:
    """Returns the normalised names of the Fashion-MNIST classes that `text` mentions."""
    return {re.sub("[- ]", "", name) for name in _NAMES.findall(text.lower())}


def _read_idx(name: str, header_bytes: int) -> np.ndarray:
    """Reads one of Fashion-MNIST's gzipped IDX files as a flat array of bytes. Raises UserError if it is missing."""
    path = dataset_folder() / name
    if not path.exists():
        raise UserError(
            f"Fashion-MNIST's {path} is missing. Run `apt-get install dataset-fashion-mnist`, "
            f"or set ${FOLDER_VARIABLE} to a folder with the dataset's four .gz files"
        )
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
