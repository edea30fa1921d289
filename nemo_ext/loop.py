"""The whole algorithm. SFT, GRPO and GSPO differ only in the parts handed in."""

from collections.abc import Sequence

from nemo_ext.algorithms.batch import mini_batches
from nemo_ext.algorithms.schedule import learning_rate
from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Example, Stream
from nemo_ext.monitor.metrics import Monitor
from nemo_ext.policy.trainer import Trainer
from nemo_ext.rollout.experience import Experience


def run_loop(
    recipe: Recipe,
    stream: Stream,
    held_out: Sequence[Example],
    experience: Experience,
    trainer: Trainer,
    monitor: Monitor,
) -> None:
    last_step = recipe.run.steps
    for step in range(last_step + 1):  # step 0 measures the starting model
        with monitor.step(step):
            if step > 0:
                examples = stream.take(recipe.algorithm.prompts_per_step)
                with monitor.timed("generation"):
                    groups, metrics = experience.collect(examples, step)
                tokens = sum(len(trajectory) for group in groups for trajectory in group.trajectories)
                monitor.record(metrics | {"train/tokens": tokens, "data/set_aside": len(stream.dataset.set_aside)})

                with monitor.timed("policy_training"):
                    batches = mini_batches(groups, recipe.algorithm)
                    monitor.record(trainer.train(batches, learning_rate(step, last_step, recipe.train)))

            with monitor.timed("weight_sync"):
                experience.refit(version=step)

            if held_out and (step % recipe.validation.every == 0 or step == last_step):
                with monitor.timed("validation"):
                    monitor.record(experience.validate(held_out))
