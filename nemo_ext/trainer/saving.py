"""The driver's view of a checkpoint's tensors while the ranks write them."""

import threading
import time
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path

from nemo_ext.core.errors import WorkerFailure
from nemo_ext.runtime.handles import Team, results
from nemo_ext.trainer.rank import Rank

_PAUSES = (0.02, 5.0)  # the fewest and most seconds between two questions to the ranks


class PendingSave:
    """Any thread may wait for it. The ranks answer between their other calls."""

    def __init__(self, ranks: Team[Rank], seconds: float) -> None:
        """It counts as stuck after so many seconds."""
        self._ranks, self._seconds, self._start = ranks, seconds, time.monotonic()
        self._asking, self._is_given_up = threading.Lock(), threading.Event()
        self._hashes: dict[Path, str] | None = None

    def hashes(self) -> dict[Path, str]:
        """Those of the ranks' files, once all are written."""
        with self._asking:
            while self._hashes is None:
                self._ask()
            return self._hashes

    def give_up(self) -> None:
        """Makes `hashes` raise, for when the ranks may never answer."""
        self._is_given_up.set()

    def _ask(self) -> None:
        spent = time.monotonic() - self._start
        calls = self._ranks.submit(Rank.written_files)
        while not self._is_given_up.is_set():
            done, pending = wait(calls, _PAUSES[0], FIRST_EXCEPTION)
            is_overdue = any(call.seconds_left == 0 for call in calls)
            if not pending or is_overdue or any(call.exception() for call in done):
                break
        if self._is_given_up.is_set():
            raise WorkerFailure("the checkpoint was given up")

        answers = results(calls)
        if None not in answers:
            self._hashes = {path: value for hashes in answers if hashes for path, value in hashes.items()}
        elif spent > self._seconds:
            raise WorkerFailure(
                f"trainer rank {answers.index(None)} has not written its part of the checkpoint after {spent:.0f} s; "
                "see cluster.storage_gb_per_second"
            )
        else:
            self._is_given_up.wait(min(max(spent / 20, _PAUSES[0]), _PAUSES[1]))
