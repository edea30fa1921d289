"""The trainer's share of a step, from the packs that it would make."""

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np

from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.flops import Flops, Work
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.packing.planner import Planner
from nemo_ext.plan.activations import TRIPS_OF_AN_ACTIVATION, layer_activations, tower_layer_bytes
from nemo_ext.plan.memory import fullest_holding
from nemo_ext.plan.pipeline import pipeline_seconds
from nemo_ext.plan.rates import Rates
from nemo_ext.plan.teacher import once_for_a_teacher, teacher_of
from nemo_ext.plan.workload import Workload, plain_positions

# Assumptions.
_ATTENTION_BACKWARD = 2.5  # over its forward pass, whose scores it computes again
_IMBALANCE = 0.1  # the busiest rank's extra share of the experts' tokens, for each doubling of their ranks
_FP8_GAIN = 1.5
_ADAM_BYTES = 60  # through memory for each weight: clearing, summing and clipping its gradient, and the step
_DRIVER_TOKENS_PER_SECOND = 1e6


@dataclass(frozen=True)
class TrainingTime:
    """Seconds in one step."""

    parts: dict[str, float]
    bubble: float  # the share of an update's passes for which a stage is idle, on average
    packs: int  # for each rank in one update

    @property
    def seconds(self) -> float:
        """All the parts together."""
        return sum(self.parts.values())


def estimate_training(
    recipe: Recipe, model: Pretrained, layout: Layout, workload: Workload, rates: Rates
) -> TrainingTime:
    """`rates` are one rank's."""
    algorithm, updates = recipe.algorithm, recipe.algorithm.mini_batches
    work = _work_by_rank(model, workload, Planner.for_trainer(plain_positions, recipe.train, layout))
    costs = _Costs(recipe, model, layout, rates)
    # Ranks meet in every layer of experts, and at the end, so each round lasts as long as its slowest pack.
    passes = np.array([[costs.passes(pack) for pack in packs] for packs in work]).max(0)
    forward, backward = passes[:, 0], passes[:, 1]
    update = pipeline_seconds(forward, backward, layout.pipeline)
    scoring = pipeline_seconds(forward, None, layout.pipeline)
    tokens = sum(pack.tokens for packs in work for pack in packs)
    parts = {
        "first packs": tokens / _DRIVER_TOKENS_PER_SECOND,  # the others are made meanwhile
        "old log-probs": algorithm.old_passes * scoring * bool(recipe.engine),
        "reference": updates * scoring * algorithm.needs_reference,
        "updates": updates * update,
        "gradient traffic": updates * costs.gradient_traffic(can_hide=backward[-1].sum() / layout.pipeline),
        "optimizer": updates * costs.optimizer(),
    }
    if recipe.teacher.path:
        parts["teacher"] = _teacher_seconds(recipe, workload, rates)
    return TrainingTime(parts, max(1 - passes.sum() / layout.pipeline / update, 0.0), len(forward))


@once_for_a_teacher
def _teacher_seconds(recipe: Recipe, workload: Workload, rates: Rates) -> float:
    """One pass over the step's answers, with its weights brought from the host and put back."""
    own, model, layout = teacher_of(recipe)
    work = _work_by_rank(model, workload, Planner.for_trainer(plain_positions, own.train, layout))
    costs = _Costs(own, model, layout, rates)
    forward = np.array([[costs.passes(pack)[0] for pack in packs] for packs in work]).max(0)
    moving = 2 * fullest_holding(own, model, layout).weights * own.model.dtype_bytes / rates.host_bytes
    return pipeline_seconds(np.tile(forward, (workload.mini_batches, 1)), None, layout.pipeline) + moving


@lru_cache(maxsize=256)
def _work_by_rank(model: Pretrained, workload: Workload, planner: Planner) -> list[list[Work]]:
    flops = Flops(model, frozen=(), remembers_images=False)
    return [[flops.forward(pack) for pack in packs] for packs in planner.plan(*_mini_batch(workload))]


_mini_batch = lru_cache(maxsize=1)(Workload.mini_batch)


class _Costs:
    """Seconds on one rank."""

    def __init__(self, recipe: Recipe, model: Pretrained, layout: Layout, rates: Rates) -> None:
        self._recipe, self._model, self._layout, self._rates = recipe, model, layout, rates
        self._size, self._ranks = recipe.model.dtype_bytes, layout.tensor * layout.context  # that share a pack
        self._per_node = recipe.cluster.gpus_per_node or layout.ranks
        self._holding = fullest_holding(recipe, model, layout)

    def passes(self, work: Work) -> np.ndarray:
        """[forward and backward, chunks]"""
        seconds = np.outer(self._layer(work), self._layout.stage_layers)
        seconds[:, 0] += self._tower(work)
        seconds[:, -1] += self._head(work)
        return seconds

    def _layer(self, work: Work) -> tuple[float, float]:
        """The average one."""
        shape, layout, rates, train = self._model.shape, self._layout, self._rates, self._recipe.train
        tokens, imbalance = work.tokens / self._ranks, 1 + _IMBALANCE * math.log2(layout.expert)
        matrix_rate = rates.matrix_flops * self._ranks * (_FP8_GAIN if train.fp8 else 1)
        projections, mlp = (flops / shape.layers / matrix_rate for flops in (work.projections, imbalance * work.mlp))
        attention = work.mixing / shape.layers / self._ranks / rates.attention_flops
        moving = TRIPS_OF_AN_ACTIVATION * tokens * layer_activations(shape, self._size, 1) / rates.memory_bytes
        fixed = rates.layer_seconds + rates.expert_seconds * shape.experts / layout.expert

        token_bytes = self._size * shape.hidden
        gathers = (2 if shape.experts else 4) * tokens * (layout.tensor - 1) * token_bytes / rates.node_bytes
        keys = tokens * fmean(mixer.context_traffic(layout.context) for mixer in shape.mixers) * self._size
        gathers += keys / rates.between(self._ranks, self._per_node)
        exchange = 2 * imbalance * tokens * shape.top_k * token_bytes * self._seconds_per_byte_to_experts()

        forward = projections + mlp + attention + moving + fixed + gathers + exchange
        gradients = 1 if self._recipe.model.lora.rank else 2  # of the inputs, and of the weights
        backward = gradients * (projections + mlp) + _ATTENTION_BACKWARD * attention + 2 * (moving + fixed)
        backward += 1.5 * gathers + exchange
        if train.recomputes_layers:
            return forward, backward + forward
        backward += train.recomputes("attention") * attention + train.recomputes("mlp") * (mlp + exchange + moving / 2)
        return forward, backward

    def _seconds_per_byte_to_experts(self) -> float:
        ranks = self._layout.expert
        nearby = min(ranks, self._per_node)
        return max((nearby - 1) / self._rates.node_bytes, (ranks - nearby) / self._rates.network_bytes) / ranks

    def _tower(self, work: Work) -> tuple[float, float]:
        rates, frozen, vision = self._rates, self._recipe.model.frozen, self._model.family.vision_shape
        activations = work.patches * vision.layers * tower_layer_bytes(self._recipe, self._model)
        linear = work.tower / rates.matrix_flops + TRIPS_OF_AN_ACTIVATION * activations / rates.memory_bytes
        attention, projector = work.tower_attention / rates.attention_flops, work.projector / rates.matrix_flops
        forward, backward = linear + attention + projector, 2 * projector * ("projector" not in frozen)
        if "vision" not in frozen:
            backward += 2 * linear + _ATTENTION_BACKWARD * attention
            backward += self._recipe.train.recomputes("vision") * (linear + attention)
        return forward / self._ranks, backward / self._ranks

    def _head(self, work: Work) -> tuple[float, float]:
        """Its backward pass computes the logits again."""
        product = work.head / self._ranks / self._rates.matrix_flops
        return product, (2 if self._recipe.model.lora.rank else 3) * product

    def gradient_traffic(self, can_hide: float) -> float:
        """Summing fp32 gradients and gathering the new weights. Overlapped, it hides behind one pack's work."""
        layout, holding = self._layout, self._holding
        stage_ranks = layout.ranks // layout.pipeline
        weights = 0.0
        for count, copies in (
            (holding.trainable - holding.trainable_in_experts, layout.data * layout.context),
            (holding.trainable_in_experts, stage_ranks // layout.expert),
        ):
            weights += count * (copies - 1) / copies
        seconds = weights * (4 + self._size) / self._rates.between(stage_ranks, self._per_node)
        return max(seconds - can_hide, 0) if self._recipe.train.overlap_grad_reduce else seconds

    def optimizer(self) -> float:
        """One step of AdamW."""
        rates, weights, offload = self._rates, self._holding.optimized, self._recipe.train.optimizer_offload
        on_the_host = 1 / rates.host_adam_weights + (4 + self._size) / rates.host_bytes
        return weights * (offload * on_the_host + (1 - offload) * _ADAM_BYTES / rates.memory_bytes)
