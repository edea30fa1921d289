"""The exceptions that the command line reports as a plain message, without a traceback."""

import errno


class UserError(Exception):
    """Raised for a mistake in the user's recipe, files or installation. The command exits with status 2."""


class RunError(Exception):
    """Raised when a run that was set up correctly cannot continue. The command exits with status 1."""


class DiskFull(RunError):
    """Raised when a write fails because the disk is full, or a quota or the limit on a file's size has been reached.

    `code` is the `errno`. A worker leaves `names_the_disk` false, and its caller, which knows what was being written
    and how large that is, replaces the message.
    """

    def __init__(self, message: str, code: int = errno.ENOSPC, names_the_disk: bool = False) -> None:
        super().__init__(message)
        self.code, self.names_the_disk = code, names_the_disk


class WorkerFailure(RunError):
    """Raised when a worker process crashes, dies or hangs. Restarting the worker may help."""


class StoredValueLost(WorkerFailure):
    """Raised when a value in the object store, such as an image, was lost with the worker or node that held it.

    The worker that tried to fetch the value is healthy, so it should not be restarted.
    """


class Suspended(BaseException):
    """Raised when a run stops on request, after saving what it could. The same command resumes the run.

    A signal handler may raise it anywhere. So, like KeyboardInterrupt, it is not caught by `except Exception`.
    """

    exit_status = 75  # EX_TEMPFAIL; the Slurm script requeues the job on this status
