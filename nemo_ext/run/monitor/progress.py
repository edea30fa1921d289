"""Shows a run's progress, reward and time left: as a bar on a terminal, and otherwise as one line for each step."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import get_console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from nemo_ext.run.monitor.metrics import Listener

_SHOWN = {"train/reward": "reward", "train/loss": "loss", "validation/accuracy": "accuracy"}


@contextmanager
def progress_bar(label: str, steps: int) -> Iterator[Listener]:
    """Yields a callback that takes each step's metrics, and shows the progress of a run of `steps` steps.

    The time left is estimated from the mean duration of the last 20 steps.
    """
    console = get_console()
    columns = (TextColumn(label), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    latest: dict[str, float] = {}
    durations: list[float] = []
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=steps)

        def show(step: int, metrics: dict[str, float]) -> None:
            latest.update(metrics)
            words = [f"{word} {latest[name]:.3f}" for name, word in _SHOWN.items() if name in latest]
            if step:
                durations[:] = [*durations[-19:], metrics["timing/train/total_step_time"]]
                words.append(f"{timedelta(seconds=round((steps - step) * sum(durations) / len(durations)))} left")
            bar.update(task, completed=step, description="  ".join(words))
            if bar.disable:
                print(f"{label} {step}/{steps}", *words, sep="  ", flush=True)

        yield show
