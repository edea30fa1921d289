"""Reminds the user of a run's alarms when it ends, since the warnings themselves have long scrolled past."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_ext.run.checkpoints.store import best_of, intact_states, step_of
from nemo_ext.run.monitor.alarms.watch import ALARMS_FILE, read_alarms

log = logging.getLogger(__name__)


@contextmanager
def ending_with_alarms(run: Path) -> Iterator[None]:
    """Lists the alarms of the run in this folder when the `with` block ends, however it does."""
    try:
        yield
    finally:
        _log_alarms(run)


def _log_alarms(run: Path) -> None:
    """Logs a warning that lists the alarms of the run in this folder, if it has had any, with the way on."""
    if not (alarms := read_alarms(run)):
        return
    standing, folder = [alarm for alarm in alarms if alarm.passed_at is None], shlex.quote(str(run))
    lines = ["This run has gone wrong:" if standing else "This run raised alarms, which have all passed:"]
    for alarm in alarms:
        lines.append(f"  {alarm.name}, {alarm.span}" + (f": {alarm.message}" if alarm in standing else ""))
    lines.append(f"They are in {run / ALARMS_FILE}, and `nemo-ext report {folder}` marks them on the curves.")
    if standing and (best := best_of(intact_states(run))):
        lines.append(f"`nemo-ext export --best {folder} DIR` takes the best checkpoint, of step {step_of(best)}.")
    log.warning("%s", "\n".join(lines))
