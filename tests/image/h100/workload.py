"""What an engine on the pretended GPUs is asked to do, and what it reports. This module does not import vLLM."""

import math
from dataclasses import dataclass

from nemo_ext.inference.engine import Usage


@dataclass(frozen=True)
class Workload:
    """The requests for one engine. `media` is the template of each prompt's images and videos, as `<image><image>`."""

    answers: int
    mean_answer: int  # in tokens. The lengths are log-normal
    media: str = "<image>"
    pause_every: int = 0  # the iterations between changes of the weights, or 0 for none
    until_decoding: float = math.inf  # the answers are given up as soon as so many decode at once, or after 100 steps

    def is_given_up(self, decoding):
        """Returns whether to stop, given how many sequences sampled in each forward pass so far."""
        if self.until_decoding == math.inf or not decoding:
            return False
        return decoding[-1] >= self.until_decoding or len(decoding) >= 100


@dataclass(frozen=True)
class Counts:
    """The work that an engine did for one workload."""

    usage: Usage  # as the engine reported it
    distinct_tokens: int  # of the prompts that were started
    sampled_tokens: int
    computed_tokens: int  # that the worker was given, apart from drafts
    decoding: list[int]  # for each forward pass, the sequences that sampled
    seconds: list[tuple[float, float]]  # for each iteration, the CPU time of the engine and of its first rank

    @property
    def prefill_ratio(self):
        return self.usage.prefilled_tokens / self.distinct_tokens

    def steps_to_fill(self, slots):
        """Returns the number of the first forward pass in which so many sequences sampled, or infinity."""
        return next((step for step, count in enumerate(self.decoding, 1) if count >= slots), math.inf)


@dataclass(frozen=True)
class Outcome:
    """The state of an engine's rank after a refit, and the counts of the workloads that followed."""

    needed_elements: int  # of the weights that the rank asked for
    read_elements: int
    parameter_elements: int
    moved_parameters: list[str]  # those that are no longer the tensors which CUDA graphs would have captured
    second_quantisations: int  # how often vLLM quantised FP8 weights again
    cache_scales: set[float]
    cache_tokens: int
    largest_graph: int  # in tokens
    counts: list[Counts]
