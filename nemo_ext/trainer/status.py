"""The part of the trainer's interface that is safe to use while the engines hold the GPUs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from nemo_ext.algorithms.algorithm import Algorithm
from nemo_ext.trainer.divergence import DivergenceTracker


class TrainerStatus(Protocol):
    """A view of `Trainer` without any method that needs the model on its GPUs.

    Objects that live for a whole run hold this view. The full `Trainer` comes only from `WeightSync.training`, so the
    type checker rejects code that would train, score or save while the trainer's memory is lent to the engines.
    """

    algorithm: Algorithm
    divergence: DivergenceTracker
    weight_version: int  # the number of steps that the weights have been trained for

    def peak_memory(self) -> dict[str, float]:
        """Returns the highest memory use of any rank in each phase since the last call, as metrics."""

    def write_side_files(self, folder: Path) -> None:
        """Writes all of a Hugging Face model folder except its weights: the config, tokenizer and processor."""

    def hash_files(self, paths: Sequence[Path]) -> list[str]:
        """Returns the checksum of each file. The ranks divide the files between them."""
