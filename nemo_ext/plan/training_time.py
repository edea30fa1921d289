"""Estimates the time that the trainer takes in one step.

Synthetic trajectories are packed into micro-batches as the trainer would pack them. Each micro-batch's cost comes from
its FLOPs, memory traffic and communication, and the pipeline schedule is then simulated with those costs.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np

from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.flops import FlopCounter, ForwardFlops
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.packing.planner import Planner
from nemo_ext.plan.activations import ACTIVATION_TRANSFERS, layer_activations, tower_layer_bytes
from nemo_ext.plan.memory import fullest_rank_parameters
from nemo_ext.plan.pipeline import pipeline_seconds
from nemo_ext.plan.rates import Rates
from nemo_ext.plan.teacher import cached_per_teacher, teacher_of
from nemo_ext.plan.workload import Workload, plain_positions

# These constants are assumptions, not measurements.
_ATTENTION_BACKWARD = 2.5  # the backward pass's time relative to the forward pass, whose scores it recomputes
_IMBALANCE = 0.1  # the busiest rank's extra share of routed tokens, for each doubling of the expert-parallel size
_FP8_GAIN = 1.5  # the speed-up of matrix products in FP8
_ADAM_BYTES = 60  # memory traffic per parameter: zeroing, summing and clipping its gradient, and the Adam step
_DRIVER_TOKENS_PER_SECOND = 1e6  # how fast the driver packs micro-batches


@dataclass(frozen=True)
class TrainingTime:
    """The estimated time that the trainer takes in one step, broken down by activity."""

    parts: dict[str, float]  # seconds by activity
    bubble: float  # the fraction of an update's forward and backward time for which the average stage is idle
    packs: int  # the number of micro-batches on each data-parallel rank in one update

    @property
    def seconds(self) -> float:
        """The trainer's total time in one step, summed over all its activities."""
        return sum(self.parts.values())


def estimate_training(
    recipe: Recipe, model: Pretrained, layout: Layout, workload: Workload, rates: Rates
) -> TrainingTime:
    """Estimates the trainer's time in one step: forward and backward passes, gradient reduction and the optimizer.

    `rates` are the hardware speeds of one trainer rank.
    """
    algorithm, updates = recipe.algorithm, recipe.algorithm.mini_batches
    work = _work_by_rank(model, workload, Planner.for_trainer(plain_positions, recipe.train, layout))
    costs = _RankCosts(recipe, model, layout, rates)
    # Ranks synchronise in every MoE layer and at the end, so concurrent micro-batches all take as long as the slowest.
    passes = np.array([[costs.passes(pack) for pack in packs] for packs in work]).max(0)
    forward, backward = passes[:, 0], passes[:, 1]
    update = pipeline_seconds(forward, backward, layout.pipeline)
    scoring = pipeline_seconds(forward, None, layout.pipeline)
    tokens = sum(pack.tokens for packs in work for pack in packs)
    parts = {
        "first packs": tokens / _DRIVER_TOKENS_PER_SECOND,  # later mini-batches are packed during training
        "old log-probs": algorithm.old_logprob_passes * scoring * bool(recipe.engine),
        "reference": updates * scoring * algorithm.needs_reference,
        "updates": updates * update,
        "gradient traffic": updates * costs.gradient_traffic(overlap=backward[-1].sum() / layout.pipeline),
        "optimizer": updates * costs.optimizer(),
    }
    if recipe.teacher.path:
        parts["teacher"] = _teacher_seconds(recipe, workload, rates)
    return TrainingTime(parts, max(1 - passes.sum() / layout.pipeline / update, 0.0), len(forward))


@cached_per_teacher
def _teacher_seconds(recipe: Recipe, workload: Workload, rates: Rates) -> float:
    """Estimates the time of the distillation teacher's forward pass over one step's answers.

    The time includes copying the teacher's weights from host memory and back.
    """
    own, model, layout = teacher_of(recipe)
    work = _work_by_rank(model, workload, Planner.for_trainer(plain_positions, own.train, layout))
    costs = _RankCosts(own, model, layout, rates)
    forward = np.array([[costs.passes(pack)[0] for pack in packs] for packs in work]).max(0)
    moving = 2 * fullest_rank_parameters(own, model, layout).weights * own.model.dtype_bytes / rates.host_bytes
    return pipeline_seconds(np.tile(forward, (workload.mini_batches, 1)), None, layout.pipeline) + moving


@lru_cache(maxsize=256)
def _work_by_rank(model: Pretrained, workload: Workload, planner: Planner) -> list[list[ForwardFlops]]:
    """Packs one synthetic mini-batch, and returns the FLOPs of each micro-batch on each data-parallel rank."""
    flops = FlopCounter(model, frozen=(), caches_tower_output=False)
    return [[flops.forward(pack) for pack in packs] for packs in planner.plan(*_mini_batch(workload))]


_mini_batch = lru_cache(maxsize=1)(Workload.mini_batch)


class _RankCosts:
    """Estimates how many seconds each part of training on a mini-batch takes on one trainer rank."""

    def __init__(self, recipe: Recipe, model: Pretrained, layout: Layout, rates: Rates) -> None:
        self._recipe, self._model, self._layout, self._rates = recipe, model, layout, rates
        # The bytes per element, and the number of ranks that share one micro-batch.
        self._size, self._ranks = recipe.model.dtype_bytes, layout.tensor * layout.context
        self._per_node = recipe.cluster.gpus_per_node or layout.ranks
        self._holding = fullest_rank_parameters(recipe, model, layout)

    def passes(self, work: ForwardFlops) -> np.ndarray:
        """Returns one micro-batch's forward and backward seconds in each pipeline chunk of layers, as [2, chunks]."""
        seconds = np.outer(self._layer(work), self._layout.stage_layers)
        seconds[:, 0] += self._tower(work)
        seconds[:, -1] += self._head(work)
        return seconds

    def _layer(self, work: ForwardFlops) -> tuple[float, float]:
        """Returns the forward and backward seconds of one micro-batch in an average decoder layer."""
        shape, layout, rates, train = self._model.shape, self._layout, self._rates, self._recipe.train
        tokens, imbalance = work.tokens / self._ranks, 1 + _IMBALANCE * math.log2(layout.expert)
        matrix_rate = rates.matrix_flops * self._ranks * (_FP8_GAIN if train.fp8 else 1)
        projections, mlp = (flops / shape.layers / matrix_rate for flops in (work.projections, imbalance * work.mlp))
        attention = work.mixing / shape.layers / self._ranks / rates.attention_flops
        moving = ACTIVATION_TRANSFERS * tokens * layer_activations(shape, self._size, 1) / rates.memory_bytes
        fixed = rates.layer_seconds + rates.expert_seconds * shape.experts / layout.expert

        token_bytes = self._size * shape.hidden
        gathers = (2 if shape.experts else 4) * tokens * (layout.tensor - 1) * token_bytes / rates.node_bytes
        keys = tokens * fmean(mixer.context_traffic(layout.context) for mixer in shape.mixers) * self._size
        gathers += keys / rates.group_bandwidth(self._ranks, self._per_node)
        exchange = 2 * imbalance * tokens * shape.top_k * token_bytes * self._seconds_per_byte_to_experts()

        forward = projections + mlp + attention + moving + fixed + gathers + exchange
        gradients = 1 if self._recipe.model.lora.rank else 2  # the inputs' gradient, and without LoRA the weights' too
        backward = gradients * (projections + mlp) + _ATTENTION_BACKWARD * attention + 2 * (moving + fixed)
        backward += 1.5 * gathers + exchange
        if train.recomputes_layers:
            return forward, backward + forward
        backward += train.recomputes("attention") * attention + train.recomputes("mlp") * (mlp + exchange + moving / 2)
        return forward, backward

    def _seconds_per_byte_to_experts(self) -> float:
        """Returns the seconds per byte of the all-to-all that sends tokens to the expert-parallel ranks."""
        ranks = self._layout.expert
        nearby = min(ranks, self._per_node)
        return max((nearby - 1) / self._rates.node_bytes, (ranks - nearby) / self._rates.network_bytes) / ranks

    def _tower(self, work: ForwardFlops) -> tuple[float, float]:
        """Returns the forward and backward seconds of one micro-batch in the vision tower and the projector."""
        rates, frozen, vision = self._rates, self._recipe.model.frozen, self._model.family.vision_shape
        activations = work.patches * vision.layers * tower_layer_bytes(self._recipe, self._model)
        linear = work.tower / rates.matrix_flops + ACTIVATION_TRANSFERS * activations / rates.memory_bytes
        attention, projector = work.tower_attention / rates.attention_flops, work.projector / rates.matrix_flops
        forward, backward = linear + attention + projector, 2 * projector * ("projector" not in frozen)
        if "vision" not in frozen:
            backward += 2 * linear + _ATTENTION_BACKWARD * attention
            backward += self._recipe.train.recomputes("vision") * (linear + attention)
        return forward / self._ranks, backward / self._ranks

    def _head(self, work: ForwardFlops) -> tuple[float, float]:
        """Returns the forward and backward seconds of one micro-batch in the output head.

        The backward pass includes computing the logits again.
        """
        product = work.head / self._ranks / self._rates.matrix_flops
        return product, (2 if self._recipe.model.lora.rank else 3) * product

    def gradient_traffic(self, overlap: float) -> float:
        """Returns the seconds that one optimizer step spends reducing fp32 gradients and all-gathering the new weights.

        With `train.overlap_grad_reduce`, up to `overlap` seconds run during a micro-batch's backward pass, and are not
        counted.
        """
        layout, holding = self._layout, self._holding
        stage_ranks = layout.ranks // layout.pipeline
        weights = 0.0
        for count, copies in (
            (holding.trainable - holding.trainable_in_experts, layout.data * layout.context),
            (holding.trainable_in_experts, stage_ranks // layout.expert),
        ):
            weights += count * (copies - 1) / copies
        seconds = weights * (4 + self._size) / self._rates.group_bandwidth(stage_ranks, self._per_node)
        return max(seconds - overlap, 0) if self._recipe.train.overlap_grad_reduce else seconds

    def optimizer(self) -> float:
        """Returns the seconds of one AdamW step, including any part that is offloaded to the host."""
        rates, weights, offload = self._rates, self._holding.optimized, self._recipe.train.optimizer_offload
        on_the_host = 1 / rates.host_adam_weights + (4 + self._size) / rates.host_bytes
        return weights * (offload * on_the_host + (1 - offload) * _ADAM_BYTES / rates.memory_bytes)
