"""Estimates the time of one training step, split into the same phases as a run's `timing/train/` metrics."""

from dataclasses import dataclass

from nemo_ext.config.layout import Layout, plan_layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.plan.decoding_time import DecodingTime, ReplicaCostModel
from nemo_ext.plan.memory import engine_memory, offloaded_trainer_bytes
from nemo_ext.plan.rates import Rates, rates_for
from nemo_ext.plan.training_time import TrainingTime, estimate_training
from nemo_ext.plan.workload import Workload

# These constants are assumptions, not measurements.
_REFIT_SECONDS_PER_LAYER = 0.01
_WAKING_SECONDS = 1.5  # for vLLM to enter sleep mode and wake up again


@dataclass(frozen=True)
class StepTime:
    """The estimated time of one training step by phase, with the GPU hours of the whole run.

    The phase `generation` counts only the time for which the trainer waits for answers.
    """

    phases: dict[str, float]  # seconds by phase
    training: TrainingTime  # the breakdown of the `policy_training` phase
    engine_fill: float | None  # the mean fraction of the engines' sequence slots in use; None without an engine
    gpu_hours: float  # for all the steps of the run
    assumptions: list[str]

    @property
    def seconds(self) -> float:
        """The estimated total time of one step, summed over its phases."""
        return sum(self.phases.values())


def estimate_step(recipe: Recipe, model: Pretrained, rates: Rates | None = None) -> StepTime:
    """Estimates the time of one step of a recipe: generation, training and weight sync.

    `rates` are the hardware speeds to assume, by default those of the recipe's cluster.
    """
    layout, workload = plan_layout(recipe, model.shape), Workload.of(recipe, model)
    rates = rates or rates_for(recipe.cluster)
    trainers, engines = _trainer_and_engine_rates(recipe, layout, rates)
    training = estimate_training(recipe, model, layout, workload, trainers)
    phases, fill = {"policy_training": training.seconds}, None
    if recipe.engine:
        replica, refit = (
            ReplicaCostModel(recipe, model, layout, workload, engines),
            _refit_seconds(recipe, model, layout, rates),
        )
        decoding, waiting = _generation(recipe, replica, training.seconds)
        phases = {"generation": waiting, **phases, "weight_sync": refit}
        fill = decoding.slot_seconds / replica.slots / decoding.seconds
    gpus = recipe.cluster.nodes * recipe.cluster.gpus_per_node
    hours = recipe.run.steps * sum(phases.values()) * gpus / 3600
    return StepTime(phases, training, fill, hours, _assumptions(recipe, workload, rates))


def _trainer_and_engine_rates(recipe: Recipe, layout: Layout, rates: Rates) -> tuple[Rates, Rates]:
    """Returns the hardware speeds of one trainer rank and of one inference engine rank.

    Each rank has a whole GPU. Without GPUs, the ranks that run at the same time share the CPU.
    """
    if recipe.cluster.has_gpus:
        return rates, rates
    sides = 2 if recipe.engine and recipe.rollout.placement == "separate" and recipe.rollout.steps_ahead else 1
    return rates.shared_by(sides * layout.ranks), rates.shared_by(
        sides * max(layout.replicas * layout.replica_ranks, 1)
    )


def _generation(recipe: Recipe, replica: ReplicaCostModel, training: float) -> tuple[DecodingTime, float]:
    """Returns an inference replica's generation time for one step, and the seconds of it for which the trainer waits.

    `training` is the trainer's seconds per step, which overlap with generation if that runs ahead on separate GPUs.
    """
    rollout = recipe.rollout
    overlap = training if rollout.placement == "separate" and rollout.steps_ahead else 0
    if rollout.max_staleness:
        decoding = replica.stream(rollout.max_staleness + 1, idle_seconds=overlap, least_seconds=overlap)
    else:
        decoding = replica.whole_batch()
    return decoding, max(decoding.seconds - overlap, 0)


def _refit_seconds(recipe: Recipe, model: Pretrained, layout: Layout, rates: Rates) -> float:
    """Estimates the seconds to send the trainer's new weights to the inference replicas.

    Where both share GPUs, this includes offloading and reloading the trainer, and vLLM's sleeping and waking.
    """
    cluster = recipe.cluster
    received = engine_memory(recipe, model, layout)[0]["engine weights"] * (2 if recipe.rollout.fp8 else 1)
    sent = received * layout.replicas * layout.replica_ranks / layout.ranks
    # On shared GPUs, an engine gets its weights from the nearest trainer ranks that together hold the whole model.
    senders = layout.ranks if layout.pipeline > 1 else max(layout.expert, layout.tensor)
    is_local = cluster.nodes == 1 or (recipe.rollout.placement == "colocated" and senders <= cluster.gpus_per_node)
    seconds = max(received, sent) / (rates.node_bytes if is_local else rates.network_bytes)
    seconds += model.shape.layers * _REFIT_SECONDS_PER_LAYER
    if recipe.uses_sleep_mode:
        seconds += (
            2 * offloaded_trainer_bytes(recipe, model, layout) / rates.host_bytes + _WAKING_SECONDS * cluster.has_gpus
        )
    return seconds


def _assumptions(recipe: Recipe, workload: Workload, rates: Rates) -> list[str]:
    """Returns the assumptions behind the time estimate, as lines for `nemo-ext plan` to print."""
    assumptions = [rates.describe(), workload.describe()]
    if recipe.engine:
        assumptions.append("that every group's rewards vary, so all are trained on and none is sampled twice")
    if recipe.engine and recipe.is_multi_turn:
        assumptions.append("that an episode decodes like one answer of its whole length, and its tools take no time")
    assumptions.append("that starting, rewards, validation and saving take no time")
    return assumptions
