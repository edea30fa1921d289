"""Writes one checkpoint, in the background, into a temporary folder that is renamed once it is complete."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from nemo_ext.core.errors import RunError
from nemo_ext.run.checkpoints.store import (
    ARRAYS_FILE,
    MODEL_FOLDER,
    TENSORS,
    State,
    new_checkpoint,
    write_state_and_checksums,
)
from nemo_ext.system.threads import WorkerThread
from nemo_ext.trainer.status import TrainerStatus
from nemo_ext.trainer.trainer import Trainer


class PendingCheckpoint:
    """A checkpoint that is being written.

    The trainer's ranks start writing their tensors when it is constructed. `complete` adds the other files, and only
    then does the folder get its final name.
    """

    def __init__(self, run: Path, step: int, trainer: Trainer, in_background: bool) -> None:
        """Creates a checkpoint's temporary folder, and starts saving the trainer's tensors in it.

        Training may continue as soon as this returns.
        """
        self.step = step
        self._trainer: TrainerStatus = trainer
        self.outcome: Future[None] | None = None  # set by `complete`; done when the save has succeeded or failed
        with ExitStack() as stack:
            self._folder = stack.enter_context(new_checkpoint(run, step, trainer.checkpoint_bytes()))
            (self._folder / TENSORS).mkdir()
            self._tensors = trainer.start_saving(self._folder / TENSORS, in_background)
            self._commit = stack.pop_all()

    def complete(
        self, state: State, arrays: bytes, before_commit: Callable[[], None], after_commit: Callable[[], None]
    ) -> None:
        """Starts a thread that waits for a checkpoint's tensors, writes its other files, and gives it its final name.

        The two callbacks run in that thread, just before and just after the rename. `outcome` becomes the thread's
        future.
        """
        self.outcome = WorkerThread().submit(partial(self._complete, state, arrays, before_commit, after_commit))

    def discard(self) -> None:
        """Abandons the checkpoint being written, and removes its temporary folder. One that is already complete is
        kept.
        """
        self._tensors.give_up()
        if self.outcome:
            wait([self.outcome])
        else:
            self._commit.__exit__(RunError, RunError("the checkpoint was given up"), None)

    def _complete(
        self, state: State, arrays: bytes, before_commit: Callable[[], None], after_commit: Callable[[], None]
    ) -> None:
        with self._commit:
            hashes = self._tensors.hashes()  # first, so that no failure removes the folder while ranks write to it
            (self._folder / ARRAYS_FILE).write_bytes(arrays)
            (self._folder / MODEL_FOLDER).mkdir()
            self._trainer.write_side_files(self._folder / MODEL_FOLDER)
            write_state_and_checksums(self._folder, state, hashes)
            before_commit()
        after_commit()
