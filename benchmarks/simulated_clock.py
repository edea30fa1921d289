"""The clock of `benchmarks.scale`, which runs as it would if the driver had a core to itself.

All the CPU time of the driver's threads counts in full, as if they took turns on one core. The time in which the driver
is ready to run, but the machine runs something else, does not count. Nor does the time that a simulated worker spends
on a core or waiting for one, since it stands for dozens of real workers. The rest may be sped up. A process of its own
keeps the time, from Linux's scheduler statistics, in a shared file.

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

    def add_simulated_worker(self):
        """Tells the clock that the calling process is a simulated worker."""
        with open(f"{self._path}.workers", "a") as workers:
            print(os.getpid(), file=workers)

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
    Path(f"{path}.workers").touch()
    with subprocess.Popen([sys.executable, "-m", __name__, path, str(os.getpid()), str(speed)]) as keeper:
        try:
            yield Clock(path, speed)
        finally:
            keeper.kill()


class _Watched:
    """A process whose use of the cores is read at every tick."""

    def __init__(self, pid):
        self._pid, self._files, self._queued, self._cpu = pid, {}, {}, 0.0
        self.since_last_time()

    def since_last_time(self):
        """Returns the process's CPU seconds, and how long each of its threads has waited for a core."""
        cpu, waits = time.clock_gettime((~self._pid << 3) | 2), []  # the clock that C's clock_getcpuclockid gives
        for thread in os.listdir(f"/proc/{self._pid}/task"):
            with suppress(OSError):  # the thread may have ended
                if thread not in self._files:
                    self._files[thread] = os.open(f"/proc/{self._pid}/task/{thread}/schedstat", os.O_RDONLY)
                queued = int(os.pread(self._files[thread], 80, 0).split()[1]) / 1e9
                waits.append(queued - self._queued.get(thread, 0))
                self._queued[thread] = queued
        working, self._cpu = cpu - self._cpu, cpu
        return working, waits


def _keep_time(path, driver_pid, speed):
    shared, driver, workers, now = np.memmap(path, np.float64, "r+"), _Watched(driver_pid), {}, time.monotonic()
    while os.getppid() == driver_pid:
        time.sleep(_TICK_SECONDS)
        before, now = now, time.monotonic()
        working, waits = driver.since_last_time()
        not_idle = working + sum(waits)
        for pid in map(int, Path(f"{path}.workers").read_text().split()):
            with suppress(OSError):  # the workers end before the clock
                workers[pid] = workers.get(pid) or _Watched(pid)
                own, waits = workers[pid].since_last_time()
                not_idle = max(not_idle, own + max(waits, default=0))
        shared[0] += working + speed * max(now - before - not_idle, 0)


if __name__ == "__main__":
    _keep_time(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
