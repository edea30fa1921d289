"""The `nemo-ext` command."""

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
    """Looks up stderr for each message, since a progress bar swaps it while drawing."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            message = f"warning: {message}"
        print(message, file=sys.stderr, flush=True)


def main() -> None:
    """Runs the command, and ends the process whatever it has left running."""
    inherited = psutil.Process().children()  # from a shell that ran `exec`, or that reads our output
    atexit.register(kill_children, inherited)  # first, so that it runs after every library's own cleaning up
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
