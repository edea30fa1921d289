"""A file lock that keeps two runs from writing to the same run folder."""

import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_ext.core.errors import UserError
from nemo_ext.system.disk import writing_to

log = logging.getLogger(__name__)


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Holds an exclusive lock on a run folder for the `with` block. Raises UserError if another run holds it.

    The folder is created if necessary. The kernel releases the lock however its holder ends, so a lock is never left
    stale. On a file system that cannot lock, this only logs a warning.
    """
    run.mkdir(parents=True, exist_ok=True)
    with (run / ".lock").open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise UserError(f"another run ({file.read()}) is writing to {run}") from None
        except OSError as error:
            log.warning("%s cannot be locked (%s), so nothing keeps a second run out of it", run, error.strerror)
        file.truncate(0)
        with writing_to(run):  # unbuffered, or closing the file would fail again
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield
