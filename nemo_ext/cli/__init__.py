"""The entry point of the `nemo-ext` command, which sets up logging and turns errors into messages and exit statuses."""

import atexit
import gc
import logging
import sys

import psutil

from nemo_ext.cli.commands import app
from nemo_ext.core.errors import RunError, Suspended, UserError
from nemo_ext.system.processes import exit_despite_threads, keep_signals_blocked, kill_children
from nemo_ext.system.quiet import quiet_libraries


class _Printer(logging.Handler):
    """A logging handler that prints messages to standard error.

    `sys.stderr` is looked up for each message, since a progress bar replaces it while it is drawing.
    """

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            message = f"warning: {message}"
        print(message, file=sys.stderr, flush=True)


def main() -> None:
    """Runs the `nemo-ext` command, and then ends the process, even if threads or child processes are still running."""
    inherited = psutil.Process().children()  # children that a shell left us, such as a reader of our output
    atexit.register(kill_children, inherited)  # registered first, so that it runs after the libraries' own clean-up
    atexit.register(gc.freeze)  # collecting the large libraries' objects would add seconds to every exit
    status = 1
    try:
        _run()
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        raise
    finally:
        exit_despite_threads(status, inherited)


def _run() -> None:
    """Runs the command. Expected errors are printed without a traceback, and a user's mistake exits with 2."""
    keep_signals_blocked()
    quiet_libraries()
    log = logging.getLogger("nemo_ext")
    log.handlers, log.propagate = [_Printer()], False
    log.setLevel(logging.INFO)
    try:
        app(prog_name="nemo-ext")
    except Suspended as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_status)
    except (UserError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        # These OS errors come from a path that the user gave.
        bad_path = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
        sys.exit(2 if isinstance(error, (UserError, *bad_path)) else 1)
