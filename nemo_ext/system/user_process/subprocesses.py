"""Records which call of users' code started each subprocess, so that a call that hangs is ended with its own."""

import functools
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from nemo_ext.system.processes import kill_all


class Subprocesses:
    """The subprocesses that one call of users' code has started."""

    def __init__(self) -> None:
        self._started: list[psutil.Process] = []
        self._were_killed = False

    def add(self, pid: int) -> None:
        """Records a new subprocess. It is killed at once if the call has been ended, since its thread may run on."""
        with suppress(psutil.NoSuchProcess):
            self._started.append(psutil.Process(pid))
        if self._were_killed:
            self.kill()

    def kill(self) -> None:
        """Kills the recorded subprocesses and their descendants."""
        self._were_killed = True
        for process in list(self._started):
            with suppress(psutil.NoSuchProcess):
                # Waiting would take the exit status away from the `Popen` or `Process` that users' code holds.
                kill_all([process, *process.children(recursive=True)], wait_seconds=0)


def report_subprocesses_to(current: Callable[[], Subprocesses | None]) -> None:
    """Makes `subprocess`, `multiprocessing` and `os.system` add each process that they start to `current()`.

    `current` must depend on a context variable. Python has no hook for this, so the functions are wrapped.
    asyncio's subprocesses and `os.popen` use `subprocess`.
    """

    def reporting(start: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(start)
        def wrapper(process: Any, *arguments: Any, **options: Any) -> None:
            start(process, *arguments, **options)
            if owner := current():
                owner.add(process.pid)

        return wrapper

    create_executor, submit = ProcessPoolExecutor.__init__, ProcessPoolExecutor.submit

    @functools.wraps(create_executor)
    def create_noting_context(executor: Any, *arguments: Any, **options: Any) -> None:
        create_executor(executor, *arguments, **options)
        executor._creators_context = copy_context()

    def submit_as_creator(executor: Any, /, *arguments: Any, **options: Any) -> Any:
        # An executor starts its workers at a `submit`, but they are its creator's, and killing one breaks it for all.
        context = getattr(executor, "_creators_context", None)  # none if it was created when the user's file was loaded
        return (context.copy() if context is not None else Context()).run(submit, executor, *arguments, **options)

    def system(command: Any) -> int:
        status = subprocess.call(command, shell=True, close_fds=False)
        return status << 8 if status >= 0 else -status  # encoded as `os.wait` does, like the original's result

    subprocess.Popen.__init__ = reporting(subprocess.Popen.__init__)  # type: ignore[method-assign]
    BaseProcess.start = reporting(BaseProcess.start)  # type: ignore[method-assign]
    ProcessPoolExecutor.__init__ = create_noting_context  # type: ignore[method-assign, assignment]
    ProcessPoolExecutor.submit = submit_as_creator  # type: ignore[method-assign]
    os.system = system
