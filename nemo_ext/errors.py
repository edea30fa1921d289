"""Errors that the command line shows as a message, without a traceback."""


class UserError(Exception):
    """A mistake in a recipe, a file or the installation. Exit status 2."""


class RunError(Exception):
    """A run that was set up correctly and cannot go on. Exit status 1."""


class WorkerFailure(RunError):
    """A worker crashed, died or hung. Starting it again may help."""


class Suspended(Exception):
    """The run was told to stop, and saved first. Running it again continues it."""

    exit_status = 75  # EX_TEMPFAIL; the Slurm script requeues on it
