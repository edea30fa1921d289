"""The training loop of `nemo-ext train`. `run/step.py` has what each step does."""

from nemo_ext.run.step import Steps


async def train_loop(steps: Steps) -> None:
    """Runs training steps from the run's current step to its last.

    A new run begins with step 0, which trains nothing and validates the starting model. Raises Suspended if the run is
    told to stop early.
    """
    run = steps.run
    await steps.weights.publish()
    if run.resumed_step is None:
        await steps.finish_step(0, run.monitor.start_step())
    while not steps.is_last(run.step):
        await steps.take_step(run.step + 1)
