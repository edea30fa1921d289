"""The training loop of `nemo-ext train`. `run/step.py` has what each step does."""

from nemo_ext.run.step import Steps


async def train_to_the_end(steps: Steps) -> None:
    """Takes steps from where the run stands until its last. Raises Suspended if the run is told to stop before."""
    run = steps.run
    await steps.weights.publish()
    if run.resumed_step is None:
        await steps.finish_step(0, run.monitor.start_step())
    while not steps.is_last(run.step):
        await steps.take_step(run.step + 1)
