"""The algorithm's keys. A name is a set of defaults for parts that combine freely."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_ext.config.section import Fraction, Section

_GSPO = {"clip_low": 3e-4, "clip_high": 4e-4, "loss_mean": "sequence"}
PRESETS: dict[str, dict[str, Any]] = {
    "gspo": _GSPO | {"ratio": "sequence"},
    "gspo_token": _GSPO | {"ratio": "sequence_token"},
    "dapo": {"clip_high": 0.28, "dynamic_sampling": 8},
    "dr_grpo": {"normalize_advantages": False, "loss_mean": "constant"},
    "cispo": {"clip": "weight", "clip_low": 1.0, "clip_high": 4.0},
    "spo": {"clip_high": 0.28, "dual_clip": 10.0},
}


class AlgorithmSettings(Section):
    """How rewards become advantages, and advantages a loss."""

    name: Literal["grpo", "gspo", "gspo_token", "dapo", "dr_grpo", "cispo", "spo", "sft"] = "grpo"
    """Each name changes some of the defaults below; see [algorithms](algorithms.md)."""
    prompts_per_step: PositiveInt = 32
    """Rows drawn each step."""
    group_size: PositiveInt = 8
    """Answers sampled for each prompt. SFT and SPO ignore it."""
    mini_batches: PositiveInt = 1
    """Optimizer updates each step, each on a share of the prompts."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What is subtracted from a reward: the mean of its group, or of the others in it."""
    normalize_advantages: bool = True
    """Divide by the standard deviation of the group's rewards."""
    ratio: Literal["token", "sequence", "sequence_token"] = "token"
    """The policy ratio: each token's, the answer's (GSPO), or the answer's with each token's gradient."""
    clip: Literal["objective", "weight"] = "objective"
    """Clip as PPO does, which drops a clipped token's gradient, or clip only its weight (CISPO)."""
    clip_low: Fraction = 0.2
    """The ratio is clipped at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Where the advantage is negative, the ratio counts for at most this."""
    loss_mean: Literal["token", "sequence", "constant"] = "token"
    """Whether every token counts equally, or every answer, or the sum is divided by the length limit."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL penalty towards the starting model. At 0 no reference model is built."""
    kl_cap: PositiveFloat | None = 10.0
    """A token's KL term is cut off here, and has no gradient beyond. `null` leaves it unbounded."""
    entropy_coef: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    old_logprobs: Literal["trainer", "sampler"] = "trainer"
    """Whose the ratio is taken against. Staleness [changes the default](asynchrony.md#the-loss)."""
    importance_sampling: Literal["none", "token", "sequence"] = "none"
    """Weigh each token or answer by the trainer's probability over the sampler's."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """Where that weight is truncated."""
    dynamic_sampling: NonNegativeInt = 0
    """Most extra batches to generate in a step, to replace groups whose answers all score alike."""
    spo_first_samples: NonNegativeInt = 8
    """Answers that estimate a prompt's value when SPO first draws it."""

    @property
    def is_rl(self) -> bool:
        """Whether it learns from rewards, as all but SFT do."""
        return self.name != "sft"

    @property
    def answers(self) -> int:
        """Trajectories for each prompt."""
        return 1 if self.name in ("sft", "spo") else self.group_size

    @property
    def old_passes(self) -> int:
        """The mini-batches of a step whose old log-probs the trainer must compute. The first update's are its own."""
        return self.mini_batches - 1 if self.is_rl and self.old_logprobs == "trainer" else 0

    @property
    def corrects_for_the_sampler(self) -> bool:
        """Whether the loss allows for a sampler that differs from the trainer."""
        return self.importance_sampling != "none" or self.old_logprobs == "sampler"

    @model_validator(mode="before")
    @classmethod
    def _with_the_names_defaults(cls, given: Any) -> Any:
        return PRESETS.get(str(given.get("name")), {}) | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        if self.mini_batches > self.prompts_per_step:
            raise ValueError(f"mini_batches ({self.mini_batches}) is above prompts_per_step ({self.prompts_per_step})")
        if self.dynamic_sampling and self.answers == 1:
            raise ValueError("dynamic_sampling needs groups of several answers")
        if self.dual_clip and self.clip == "weight":
            raise ValueError("dual_clip needs clip=objective")
        return self
