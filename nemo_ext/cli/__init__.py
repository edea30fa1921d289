"""The `nemo-ext` command."""

import logging
import sys

from nemo_ext.cli.commands import app
from nemo_ext.errors import RunError, Suspended, UserError
from nemo_ext.processes import keep_signals_blocked
from nemo_ext.quiet import quiet_libraries


class _Printer(logging.Handler):
    """Looks up stderr for each message, since a progress bar swaps it while drawing."""

    def emit(self, record: logging.LogRecord) -> None:
        print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr, flush=True)


def main() -> None:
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
