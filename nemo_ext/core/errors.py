"""Errors that the command line shows as a message, without a traceback."""


class UserError(Exception):
    """A mistake in a recipe, a file or the installation. Exit status 2."""


class RunError(Exception):
    """A run that was set up correctly and cannot go on. Exit status 1."""


class WorkerFailure(RunError):
    """A worker crashed, died or hung. Starting it again may help."""


class LostWithWorker(WorkerFailure):
    """Something that another worker kept is gone. The one that missed it is sound."""


class Suspended(BaseException):
    """The run was told to stop, and saved what it could. Running it again continues it.

    A signal handler may raise it anywhere, so like KeyboardInterrupt it passes `except Exception`.
    """

    exit_status = 75  # EX_TEMPFAIL; the Slurm script requeues on it
