"""metrics.jsonl: one line for each step."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

METRICS_FILE = "metrics.jsonl"
type Listener = Callable[[int, dict[str, float]], None]


def read_metrics(run: Path) -> list[dict[str, float]]:
    """Every complete line, so that a run in progress can be read."""
    lines = (run / METRICS_FILE).read_text(encoding="utf-8").split("\n")[:-1]
    return [json.loads(line) for line in lines]


class Monitor:
    def __init__(self, run: Path, devices: int, listeners: Sequence[Listener] = ()) -> None:
        self._path, self._devices, self._listeners = run / METRICS_FILE, devices, listeners
        self._metrics: dict[str, float] = {}

    def record(self, metrics: dict[str, float]) -> None:
        self._metrics |= metrics

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._metrics[f"timing/train/{phase}"] = time.perf_counter() - start

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        self._metrics = metrics = {}
        with self.timed("total_step_time"):
            yield
        if "train/tokens" in metrics:
            seconds = metrics["timing/train/total_step_time"] - metrics.get("timing/train/validation", 0)
            metrics["performance/tokens_per_sec_per_gpu"] = metrics["train/tokens"] / seconds / self._devices
        # JSON has no NaN.
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        for listener in self._listeners:
            listener(step, metrics)
