"""The whole algorithm. SFT, GRPO, SPO and the rest differ only in the parts handed in."""

from collections.abc import Sequence

from nemo_ext.algorithms.batch import mini_batches
from nemo_ext.checkpoints.keeper import Keeper
from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Example
from nemo_ext.experience.source import Experience
from nemo_ext.monitor.metrics import Monitor
from nemo_ext.monitor.snapshots import Snapshots
from nemo_ext.policy.trainer import Trainer


def run_loop(
    recipe: Recipe,
    held_out: Sequence[Example],
    experience: Experience,
    trainer: Trainer,
    monitor: Monitor,
    snapshots: Snapshots,
    checkpoints: Keeper,
) -> None:
    resumed = checkpoints.resume()
    monitor.rewind(resumed)
    snapshots.rewind(resumed)
    experience.refit(version=resumed or 0)

    for step in range(0 if resumed is None else resumed + 1, recipe.run.steps + 1):
        with monitor.step(step) as metrics:
            if step > 0:  # step 0 only measures the starting model
                with monitor.timed("generation"):
                    groups = experience.collect(step, metrics)
                with monitor.timed("policy_training"):
                    metrics |= trainer.step(step, mini_batches(groups, recipe))
                with monitor.timed("generation"):
                    experience.await_generation()  # of the next batch, with rollout.overlap
                with monitor.timed("weight_sync"):
                    experience.refit(version=step)
                snapshots.take(step, groups, trainer.expert_load)

            if held_out and (step % recipe.validation.every == 0 or step == recipe.run.steps):
                with monitor.timed("validation"):
                    metrics |= experience.validate(held_out)
            metrics |= trainer.peak_memory()

        if checkpoints.is_due(step):
            experience.hand_back()
            checkpoints.save(step, metrics)
