"""Measures a trainer rank's peak memory in each phase of a step, and records profiler traces."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch


class MemoryPeaks:
    """Records the peak memory use, in bytes, of each named phase of a trainer rank's work.

    It measures allocated GPU memory if the device is a GPU, and otherwise the process's resident memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._peaks: dict[str, int] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Records the peak memory of the `with` block under `name`, keeping the highest if the name is used again.

        Blocks must not nest.
        """
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            with suppress(OSError):  # some sandboxes refuse this reset, and the peak then covers the process's life
                Path("/proc/self/clear_refs").write_text("5")
        yield
        self._peaks[name] = max(self._peaks.get(name, 0), self._peak())

    def take(self) -> dict[str, int]:
        """Returns each phase's peak memory in bytes since the last call, and clears the record."""
        peaks, self._peaks = self._peaks, {}
        return peaks

    def _peak(self) -> int:
        """Returns the peak memory in bytes since the counter was last reset."""
        if self._on_gpu:
            return torch.cuda.max_memory_allocated()
        return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())))


@contextmanager
def profiled(trace: Path | None) -> Iterator[None]:
    """Profiles the `with` block and writes a Chrome trace to the file `trace`. Does nothing if `trace` is None."""
    if trace is None:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    trace.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(trace))
