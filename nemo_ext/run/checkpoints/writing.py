"""One checkpoint on its way to the disk."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from nemo_ext.core.errors import RunError
from nemo_ext.run.checkpoints.store import ARRAYS_FILE, MODEL_FOLDER, TENSORS, State, new_checkpoint, seal
from nemo_ext.system.threads import WorkerThread
from nemo_ext.trainer.status import TrainerStatus
from nemo_ext.trainer.trainer import Trainer


class PendingCheckpoint:
    """The ranks start on their tensors at once. The folder gets its name only when all else is in it too."""

    def __init__(self, run: Path, step: int, trainer: Trainer, in_background: bool) -> None:
        """The trainer must have its GPUs. It may train on as soon as this returns."""
        self.step = step
        self._trainer: TrainerStatus = trainer
        self.outcome: Future[None] | None = None  # from `complete` on
        with ExitStack() as stack:
            self._folder = stack.enter_context(new_checkpoint(run, step))
            (self._folder / TENSORS).mkdir()
            self._tensors = trainer.start_saving(self._folder / TENSORS, in_background)
            self._commit = stack.pop_all()

    def complete(self, state: State, arrays: bytes, last_of_all: Callable[[], None], then: Callable[[], None]) -> None:
        """Adds the rest and commits the folder, in a thread. The functions run just before that and just after."""
        self.outcome = WorkerThread().submit(partial(self._complete, state, arrays, last_of_all, then))

    def discard(self) -> None:
        """Removes it, unless it is whole already."""
        self._tensors.give_up()
        if self.outcome:
            wait([self.outcome])
        else:
            self._commit.__exit__(RunError, RunError("the checkpoint was given up"), None)

    def _complete(self, state: State, arrays: bytes, last_of_all: Callable[[], None], then: Callable[[], None]) -> None:
        with self._commit:
            (self._folder / ARRAYS_FILE).write_bytes(arrays)
            (self._folder / MODEL_FOLDER).mkdir()
            self._trainer.write_side_files(self._folder / MODEL_FOLDER)
            seal(self._folder, state, self._tensors.hashes())
            last_of_all()
        then()
