"""The whole algorithm. SFT, GRPO, SPO and the rest differ only in the parts handed in."""

from collections.abc import Callable, Sequence

from nemo_ext.algorithms.batch import mini_batches
from nemo_ext.checkpoints.keeper import Keeper
from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Example
from nemo_ext.errors import UserError
from nemo_ext.experience.source import Experience
from nemo_ext.monitor.metrics import Monitor
from nemo_ext.monitor.snapshots import Snapshots
from nemo_ext.policy.trainer import Trainer


def run_loop(
    recipe: Recipe,
    is_last: Callable[[int, int], bool],
    held_out: Sequence[Example],
    experience: Experience,
    trainer: Trainer,
    monitor: Monitor,
    snapshots: Snapshots,
    checkpoints: Keeper,
) -> int:
    """Returns the last step. `is_last` knows it by its number and by the rows drawn so far."""
    resumed = checkpoints.resume()
    monitor.rewind(resumed)
    snapshots.rewind(resumed)
    experience.refit(version=resumed or 0)

    step = -1 if resumed is None else resumed
    finished: int | None = max(step, 0)  # the step that could be saved now; none in the middle of an update
    try:
        while not is_last(step, experience.rows_drawn):
            step += 1
            with monitor.step(step) as metrics:
                if step > 0:  # step 0 only measures the starting model
                    with monitor.timed("generation"):
                        groups = experience.collect(step, metrics)
                    finished = None
                    with monitor.timed("policy_training"):
                        metrics |= trainer.step(step, mini_batches(groups, recipe))
                    with monitor.timed("generation"):
                        experience.await_generation()  # of the next batch, with rollout.overlap
                    with monitor.timed("weight_sync"):
                        experience.refit(version=step)
                    snapshots.take(step, groups, trainer.expert_load)
                    finished = step

                is_final = is_last(step, experience.rows_drawn)
                if held_out and (step % recipe.validation.every == 0 or is_final):
                    with monitor.timed("validation"):
                        metrics |= experience.validate(held_out)
                metrics |= trainer.peak_memory()

            checkpoints.review(step, is_final)
            if checkpoints.is_due(step, is_final):
                experience.hand_back()
                checkpoints.save(step, metrics, is_final)
    except UserError as error:  # a row or a reward, which the user can mend
        if finished is not None:
            experience.hand_back()
            checkpoints.save_before_failing(finished, error)
        raise
    return step
