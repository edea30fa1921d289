"""Sends a run's metrics to TensorBoard and Weights & Biases.

Each dashboard is written by its own thread, so that neither can stop or slow training.
"""

import logging
import queue
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from nemo_ext.config.schema import Recipe
from nemo_ext.run.monitor.metrics import Listener
from nemo_ext.run.monitor.sample_table import COLUMNS, sample_rows
from nemo_ext.system.atomic import write_atomically

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 30
# Opens a dashboard, given the first step that will be written to it.
type Opener = Callable[[int], AbstractContextManager[Listener]]


@contextmanager
def dashboards(run: Path, recipe: Recipe) -> Iterator[list[Listener]]:
    """Yields a callback for each step's metrics for each dashboard (TensorBoard, W&B) that the recipe turns on.

    The dashboards are closed afterwards.
    """
    openers: dict[str, Opener] = {}
    if recipe.monitor.tensorboard:
        openers["TensorBoard"] = partial(_tensorboard, run)
    if recipe.monitor.wandb_project:
        openers["Weights & Biases"] = partial(_wandb, run, recipe)
    with ExitStack() as stack:
        yield [stack.enter_context(background_listener(name, opener)) for name, opener in openers.items()]


@contextmanager
def background_listener(name: str, opener: Opener) -> Iterator[Listener]:
    """Yields a callback that queues each step's metrics for a background thread, which writes them to a dashboard.

    The thread calls `opener` when the first step arrives. If the dashboard fails, a warning is logged and the run
    continues. Leaving the `with` block waits a limited time for the queue to be written.
    """
    steps: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()

    def work() -> None:
        try:
            with ExitStack() as stack:
                write = None
                for step, metrics in iter(steps.get, None):
                    write = write or stack.enter_context(opener(step))
                    write(step, metrics)
        except Exception as error:
            log.warning("%s stopped, and the run goes on without it: %r", name, error)

    def listen(step: int, metrics: dict[str, float]) -> None:
        if thread.is_alive():
            steps.put((step, dict(metrics)))

    thread = threading.Thread(target=work, daemon=True, name=name)
    thread.start()
    try:
        yield listen
    finally:
        steps.put(None)
        thread.join(_CLOSING_SECONDS)
        if thread.is_alive():
            log.warning("%s did not finish within %d s; metrics.jsonl has every step", name, _CLOSING_SECONDS)


@contextmanager
def _tensorboard(run: Path, first_step: int) -> Iterator[Listener]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    # With `purge_step`, steps that are run again after a restart replace their earlier values.
    with SummaryWriter(str(run / "tensorboard"), purge_step=first_step, max_queue=1000, flush_secs=10) as writer:
        yield write


@contextmanager
def _wandb(run: Path, recipe: Recipe, first_step: int) -> Iterator[Listener]:
    import wandb

    sends_samples = recipe.monitor.wandb_samples

    def write(step: int, metrics: dict[str, float]) -> None:
        nonlocal sends_samples
        session.log(metrics | {"step": step})
        try:  # a table is staged on disk and uploaded as a file, which can fail where the metrics do not
            if sends_samples and (rows := sample_rows(run, step)):
                session.log({"samples": wandb.Table(columns=[*COLUMNS], data=rows), "step": step})
        except Exception as error:
            sends_samples = False
            log.warning("Weights & Biases gets no more samples, but still gets the metrics: %r", error)

    identity = run / "wandb-id"  # stored, so that a requeued job continues the same curves
    if not identity.exists():
        write_atomically(identity, uuid.uuid4().hex)
    with wandb.init(
        project=recipe.monitor.wandb_project,
        entity=recipe.monitor.wandb_entity,
        name=recipe.monitor.wandb_name or run.absolute().name,
        id=identity.read_text(),
        resume="allow",
        dir=run,
        config=recipe.model_dump(mode="json"),
        settings=wandb.Settings(console="off", silent=True),
    ) as session:
        session.define_metric("*", step_metric="step")  # wandb's own step counter cannot go back after a restart
        yield write
