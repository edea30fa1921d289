"""The clock of `benchmarks.scale`, which runs as it would if the driver had a core to itself.

All the CPU time of the driver's threads counts in full, as if they took turns on one core. The time in which the driver
is ready to run, but the machine runs something else, does not count. The rest, in which the driver waits for its
workers, may be sped up. A process of its own keeps the time, from Linux's scheduler statistics, in a shared file.

Usage, by `running_clock`: python -m benchmarks.simulated_clock FILE DRIVER_PID SPEED
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

_TICK_SECONDS = 0.05


class Clock:
    """A reader of the simulated time in the file `path`, which can be sent to the workers."""

    def __init__(self, path, speed):
        self._path, self._speed, self._time = path, speed, np.memmap(path, np.float64, "r")

    def __reduce__(self):
        return Clock, (self._path, self._speed)

    def now(self):
        """Returns the simulated time, in seconds."""
        return float(self._time[0])

    def sleep_until(self, moment):
        """Blocks until the simulated time is `moment` or later."""
        while (left := moment - self.now()) > 0:
            time.sleep(max(left / max(self._speed, 1), _TICK_SECONDS))


@contextmanager
def running_clock(folder, speed):
    """Keeps time for a `with` block, with this process as the driver, and yields the `Clock`."""
    if not Path("/proc/self/schedstat").exists():
        sys.exit("The simulation needs Linux's scheduler statistics, in /proc/self/schedstat")
    np.zeros(1).tofile(path := folder / "clock")
    with subprocess.Popen([sys.executable, "-m", __name__, path, str(os.getpid()), str(speed)]) as keeper:
        try:
            yield Clock(path, speed)
        finally:
            keeper.kill()


def _queued_seconds(pid):
    """Returns how long each thread of a process has waited for a core, by thread id."""
    seconds = {}
    for thread in os.listdir(f"/proc/{pid}/task"):
        with suppress(OSError), open(f"/proc/{pid}/task/{thread}/schedstat", "rb", buffering=0) as file:  # it may end
            seconds[thread] = int(file.read(80).split()[1]) / 1e9
    return seconds


def _keep_time(path, driver, speed):
    shared, cpu_clock = np.memmap(path, np.float64, "r+"), (~driver << 3) | 2  # as from C's clock_getcpuclockid

    def read():
        return time.monotonic(), time.clock_gettime(cpu_clock), _queued_seconds(driver)

    after = read()
    while os.getppid() == driver:
        time.sleep(_TICK_SECONDS)
        before, after = after, read()
        real, working = after[0] - before[0], after[1] - before[1]
        queued = sum(seconds - before[2].get(thread, 0) for thread, seconds in after[2].items())
        shared[0] += working + speed * max(real - working - queued, 0)


if __name__ == "__main__":
    _keep_time(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
