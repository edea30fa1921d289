"""The keys for sampling answers, in training and in validation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import model_validator as check_section

from nemo_ext.config.section import Section


class Rollout(Section):
    """Which engine generates the answers to train on, where it runs and how it samples."""

    engine: Literal["vllm", "transformers"] | None = None
    """What generates. By default `vllm` on GPUs and `transformers` on a CPU."""
    max_new_tokens: PositiveInt = 1024
    """Longest answer. With tools, all that follows the prompt: turns, observations and their images."""
    temperature: PositiveFloat = 1.0
    """Applied by the sampler and the trainer alike."""
    top_p: float = 1.0
    """Must be 1: the trainer cannot reproduce a truncated distribution."""
    top_k: int = 0
    """Must be 0, for the same reason."""
    replicas: PositiveInt | None = None
    """Copies of the engine. By default one on a CPU, and as many as fit on GPUs."""
    max_sequences: PositiveInt = 256
    """Answers that one replica decodes at a time, or with `data_parallel` each of its copies."""
    max_images: PositiveInt = 8
    """Most images in one sequence, those from tools included. Rows with more are set aside by name."""
    max_videos: NonNegativeInt = 4
    """Likewise for videos."""
    tensor: PositiveInt | None = None
    """GPUs that one vLLM replica is split over, across nodes too. By default the fewest that leave room for a cache."""
    expert_parallel: bool = False
    """Give each of a replica's GPUs whole experts, not a slice of every expert."""
    data_parallel: PositiveInt = 1
    """Copies of attention in a replica, each on `tensor` GPUs, which share its experts. Needs `expert_parallel`."""
    placement: Literal["colocated", "separate"] = "colocated"
    """Take turns with the trainer on its GPUs, or generate on others."""
    gpus: NonNegativeInt = 0
    """With `separate`, how many of the cluster's GPUs generate. The rest train."""
    max_staleness: NonNegativeInt = 0
    """Most steps between a token's weights and the step that trains on it; see [asynchrony](asynchrony.md)."""
    lead: Literal["auto", "full"] = "auto"
    """Run only as far ahead as [keeps the trainer busy](asynchrony.md#the-lead), or always to that bound."""
    overlap: bool = False
    """With `separate`, generate just the next batch while training on this one. `max_staleness` goes further."""
    gpu_memory: Annotated[float, Field(gt=0, le=1)] = 0.7
    """The share of each GPU that vLLM takes."""
    fp8: bool = False
    """Have vLLM quantise the decoder's matrices to FP8, by blocks, as they arrive in each refit."""
    replay_routes: bool = False
    """Make the trainer use the experts that the sampler chose."""
    max_logprob_gap: PositiveFloat | None = None
    """Stop if sampler and trainer first differ by more, on average. By default 0.2; 0.02 in fp32; 6 for ART groups."""
    vllm_options: dict[str, Any] = {}
    """More arguments for `vllm.LLM`."""
    reward_workers: PositiveInt = 2
    """Processes that run the rewards."""
    reward_timeout: PositiveFloat = 30
    """Seconds that one reward may take over one answer, or over a group if it takes one."""
    agent: str | None = None
    """A function that plays each episode through [the endpoint](agents.md), as `file.py:name`."""
    agent_options: dict[str, Any] = {}
    """More keyword arguments for it."""
    agent_workers: PositiveInt = 1
    """Processes that run it, on the driver's node. Each has its own copy of the agent's state."""
    agent_concurrency: PositiveInt = 2048
    """Most episodes that it plays at a time."""
    agent_timeout: PositiveFloat = 600
    """Seconds that it may take from a reply to its next request, or to its end. Waiting for the policy is free."""
    agent_max_replies: PositiveInt = 256
    """Most replies that one of its episodes gets."""
    save: bool = False
    """Write each step's groups to `rollouts/`, to replay through `data.trajectories`."""

    @property
    def steps_ahead(self) -> int:
        """How many batches may be in flight beyond the one that is trained on next."""
        return self.max_staleness or int(self.overlap)

    @property
    def slots(self) -> int:
        """The answers that one replica decodes at a time."""
        return self.max_sequences * self.data_parallel

    @check_section(mode="after")
    def _copies_share_experts(self) -> Self:
        if self.data_parallel > 1 and not self.expert_parallel:
            raise ValueError("data_parallel needs rollout.expert_parallel=true; otherwise use more replicas")
        return self

    @check_section(mode="after")
    def _options_have_an_agent(self) -> Self:
        if self.agent_options and not self.agent:
            raise ValueError("agent_options needs rollout.agent")
        return self

    @check_section(mode="after")
    def _samples_the_whole_distribution(self) -> Self:
        if self.top_p != 1 or self.top_k > 0:
            raise ValueError(
                "top_p and top_k would bias the gradient, since the trainer normalises over the whole vocabulary; "
                "lower rollout.temperature instead (validation.top_p and validation.top_k are free)"
            )
        return self


class Validation(Section):
    """How often the held-out rows are answered, and with what sampling."""

    every: PositiveInt = 10
    """Steps between validations. Step 0 and the last step are always validated."""
    max_rows: PositiveInt | None = None
    """Use only the first rows of the file."""
    samples: PositiveInt = 1
    """Answers for each row."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling; 1 turns it off."""
    top_k: NonNegativeInt = 0
    """Sample among this many likeliest tokens; 0 turns it off."""
    max_new_tokens: PositiveInt | None = None
    """By default `rollout.max_new_tokens`."""
