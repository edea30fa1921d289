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

    The time left is estimated from the mean duration of the last 20 steps. A value that the latest step did not
    measure, such as the accuracy between two validations, is shown with the step that did.
    """
    console = get_console()
    columns = (TextColumn(label), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    latest: dict[str, tuple[int, float]] = {}  # each metric's last step and value
    durations: list[float] = []
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=steps)

        def show(step: int, metrics: dict[str, float]) -> None:
            latest.update({name: (step, metrics[name]) for name in _SHOWN if name in metrics})
            words = []
            for name in (name for name in _SHOWN if name in latest):
                measured_at, value = latest[name]
                words.append(f"{_SHOWN[name]} {value:.3f}" + ("" if measured_at == step else f" (step {measured_at})"))
            if step:
                durations[:] = [*durations[-19:], metrics["timing/train/total_step_time"]]
                words.append(f"{timedelta(seconds=round((steps - step) * sum(durations) / len(durations)))} left")
            bar.update(task, completed=step, description="  ".join(words))
            if bar.disable:
                print(f"{label} {step}/{steps}", *words, sep="  ", flush=True)

        yield show
