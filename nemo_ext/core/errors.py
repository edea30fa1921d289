"""The exceptions that the command line reports as a plain message, without a traceback."""


class UserError(Exception):
    """Raised for a mistake in the user's recipe, files or installation. The command exits with status 2."""


class RunError(Exception):
    """Raised when a run that was set up correctly cannot continue. The command exits with status 1."""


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
