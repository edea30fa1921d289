"""A rank's peak memory in each phase, and the profiler."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch


class MemoryPeaks:
    """In bytes: of the GPU where there is one, and otherwise of the process."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._peaks: dict[str, int] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Records the block's peak, keeping the highest under each name. Blocks must not nest."""
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            with suppress(OSError):  # some sandboxes refuse, and then the peak is the process's
                Path("/proc/self/clear_refs").write_text("5")
        yield
        self._peaks[name] = max(self._peaks.get(name, 0), self._peak())

    def take(self) -> dict[str, int]:
        """The peaks since the last call, which are then forgotten."""
        peaks, self._peaks = self._peaks, {}
        return peaks

    def _peak(self) -> int:
        if self._on_gpu:
            return torch.cuda.max_memory_allocated()
        return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())))


@contextmanager
def profiled(trace: Path | None) -> Iterator[None]:
    """Writes a Chrome trace of the block, or does nothing if `trace` is None."""
    if trace is None:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    trace.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(trace))
