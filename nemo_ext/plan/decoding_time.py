"""Estimates the time that one inference replica takes to generate its share of a step's answers.

In this model, each decoding iteration reads from memory the weights that it uses and the KV cache of every running
sequence. Compute time and a fixed overhead for each layer are added to that.
"""

import math
from dataclasses import dataclass

import numpy as np

from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.flops import FlopCounter
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.packing.planner import Planner
from nemo_ext.plan.activations import ACTIVATION_TRANSFERS, layer_activations, tower_layer_bytes
from nemo_ext.plan.memory import engine_memory
from nemo_ext.plan.rates import Rates
from nemo_ext.plan.workload import Workload, plain_positions

_TICKS = 200  # the number of simulation steps into which the longest answer is divided
_SAMPLING_BYTES = 40  # the memory traffic of sampling, for each logit


@dataclass(frozen=True)
class DecodingTime:
    """The estimated time that one inference replica spends generating the answers of one step."""

    seconds: float
    slot_seconds: float  # the time that each answer spends being decoded, summed over the answers


class ReplicaCostModel:
    """A cost model of one inference replica, which estimates the time of prefill and decoding.

    `rates` are the hardware speeds of one of the replica's ranks.
    """

    def __init__(self, recipe: Recipe, model: Pretrained, layout: Layout, workload: Workload, rates: Rates) -> None:
        shape, ranks, size = model.shape, layout.replica_ranks, recipe.model.dtype_bytes
        self._shape, self._workload, self._rates, self._ranks = shape, workload, rates, ranks
        self._replicas, self.slots, self._copies = layout.replicas, recipe.rollout.slots, recipe.rollout.data_parallel
        self._size, self._weight_size = size, 1 if recipe.rollout.fp8 else size
        # One rank's bytes of KV cache for the average token, and of recurrent state for the average answer.
        self._token_bytes = shape.cache(ranks // self._copies) * size / self._copies
        self._state_bytes = 4 * shape.state(ranks // self._copies) / self._copies
        self._state_tokens = self._state_bytes / self._token_bytes
        self._cache_tokens = engine_memory(recipe, model, layout)[0]["engine cache"] / self._token_bytes
        # vLLM stores a group's prompt once, but reads it for each answer.
        self._prompt_reads = 1 if recipe.engine == "vllm" else 1 / workload.answers
        # vLLM caches a recurrent state only every thousand tokens or so, and a group's answers start before it has done
        # so. Each answer then prefills the prompt itself.
        self._prefills_each = recipe.engine == "vllm" and bool(self._state_bytes)
        self._runs_experts_singly = recipe.engine != "vllm"
        is_on_one_node = ranks <= (recipe.cluster.gpus_per_node or ranks)
        self._latency = rates.node_latency_seconds if is_on_one_node else rates.network_latency_seconds
        self._link = rates.node_bytes if is_on_one_node else rates.network_bytes

        [[prompt]] = Planner(plain_positions, workload.prompt_tokens + 1).plan([workload.one_prompt()], [0])
        work = FlopCounter(model, frozen=(), caches_tower_output=False).forward(prompt)
        self._token_flops = (work.projections + work.mlp) / work.tokens
        self._mixing_flops = [sum(mixer.mixing_flops(*unit) for mixer in shape.mixers) for unit in ((1, 0), (0, 1))]
        self._dense_weights, self._activations = shape.dense_weights, layer_activations(shape, size, 1)
        tower_bytes = work.patches * model.family.vision_shape.layers * tower_layer_bytes(recipe, model)
        tower = (work.tower + work.projector) / rates.matrix_flops + work.tower_attention / rates.attention_flops
        self._tower_seconds = (tower + ACTIVATION_TRANSFERS * tower_bytes / rates.memory_bytes) / ranks

    def prefill_seconds(self, tokens: float, context: float) -> float:
        """Returns the seconds to prefill `tokens` tokens, each of which attends to `context` tokens on average."""
        shape, rates = self._shape, self._rates
        attention = (self._mixing_flops[0] + self._mixing_flops[1] * context) / rates.attention_flops
        moving = ACTIVATION_TRANSFERS * shape.layers * self._activations / rates.memory_bytes
        computing = (self._token_flops / rates.matrix_flops + attention + moving) / self._ranks
        reducing = 2 * shape.layers * 2 * (self._ranks - 1) / self._ranks * shape.hidden * self._size / self._link
        return tokens * (computing + reducing)

    def prompts_seconds(self, answers: float) -> float:
        """Returns the seconds to encode the images and prefill the prompts for `answers` answers.

        The answers of a group share one prefill, except where vLLM runs a model with recurrent layers.
        """
        tokens = self._workload.prompt_tokens
        prefills = answers if self._prefills_each else answers / self._workload.answers
        return answers / self._workload.answers * self._tower_seconds + prefills * self.prefill_seconds(
            tokens, tokens / 2
        )

    def iteration_seconds(self, answers: float, length: float) -> float:
        """Returns the seconds of one decoding iteration, which adds one token to each of `answers` running answers.

        `length` is the mean number of tokens that those answers have so far, without their prompts.
        """
        shape, rates, prompt = self._shape, self._rates, self._workload.prompt_tokens
        experts_used = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** answers) if shape.experts else 1
        layers = self._copies * self._dense_weights + shape.layers * 3 * experts_used * shape.mlp_width * shape.hidden
        head = shape.vocab * shape.hidden
        weights = (layers * self._weight_size + self._copies * head * self._size) / self._ranks
        cache = answers * ((self._prompt_reads * prompt + length) * self._token_bytes + 2 * self._state_bytes)
        reading = (weights + cache + answers * shape.vocab * _SAMPLING_BYTES) / rates.memory_bytes
        computing = (
            self.prefill_seconds(answers, prompt + length) + answers * 2 * head / self._ranks / rates.matrix_flops
        )
        fixed = rates.decoding_layer_seconds + 2 * self._latency * (self._ranks > 1)
        fixed += rates.expert_seconds * experts_used * self._runs_experts_singly
        return reading + computing + shape.layers * fixed

    def max_concurrent_answers(self, length: float) -> float:
        """Returns how many answers of `length` tokens an inference replica can decode at once.

        The limits are the size of its KV cache and the recipe's cap on concurrent sequences.
        """
        each = length + self._state_tokens + self._workload.prompt_tokens / self._workload.answers
        return max(min(self.slots, self._cache_tokens / each), 1)

    def whole_batch(self) -> DecodingTime:
        """Estimates the generation time of a step whose answers are all requested at once.

        Decoding is simulated on the inference replica that has the longest answer. Answers wait while its KV cache is
        full, or while it runs as many sequences as it may.
        """
        workload = self._workload
        replicas = min(self._replicas, workload.prompts)
        lengths = workload.answer_lengths(workload.prompts * workload.answers)[::replicas]
        lengths = np.random.default_rng(0).permutation(lengths)
        done, tick = np.zeros(len(lengths), int), math.ceil(lengths.max() / _TICKS)
        seconds, slot_seconds = self.prompts_seconds(len(lengths)), 0.0
        while len(running := np.flatnonzero(done < lengths)[: self.slots]):
            cached = np.cumsum(done[running] + self._state_tokens + workload.prompt_tokens / workload.answers)
            running = running[: max(np.count_nonzero(cached <= self._cache_tokens), 1)]
            new = np.minimum(lengths[running] - done[running], tick)
            answers = new.sum() / new.max()
            spent = new.max() * self.iteration_seconds(answers, done[running].mean() + new.mean() / 2)
            seconds, slot_seconds = seconds + spent, slot_seconds + answers * spent
            done[running] += new
        return DecodingTime(seconds, slot_seconds)

    def stream(self, batches_in_flight: int, idle_seconds: float, least_seconds: float) -> DecodingTime:
        """Estimates the generation time per step in asynchronous RL, where answers are generated in a steady stream.

        A range of numbers of concurrent answers is tried, and the fastest is used. The longest answer must finish
        within `batches_in_flight` steps, less `idle_seconds`. A step lasts at least `least_seconds`.
        """
        workload = self._workload
        lengths = workload.answer_lengths(workload.prompts * workload.answers)
        answers, tokens = len(lengths) / self._replicas, lengths.sum() / self._replicas
        length = (lengths.astype(float) ** 2).sum() / lengths.sum() / 2  # the mean length so far of a running answer
        best = DecodingTime(math.inf, 0)
        for running in np.geomspace(
            1, max(min(self.max_concurrent_answers(length), batches_in_flight * answers), 1), 40
        ):
            iteration = self.iteration_seconds(running, length)
            in_flight = running * (length + workload.prompt_tokens / workload.answers)  # prefilled again at a refit
            prefill = self.prompts_seconds(answers) + self.prefill_seconds(in_flight, workload.prompt_tokens + length)
            decoding = max(tokens / running * iteration, (lengths.max() * iteration + idle_seconds) / batches_in_flight)
            if (seconds := max(prefill + decoding, least_seconds)) < best.seconds:
                best = DecodingTime(seconds, tokens * iteration)
        return best
