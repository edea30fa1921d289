"""The algorithm's keys. A name is a set of defaults for parts that combine freely."""

import inspect
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_ext.config.section import Fraction, Section
from nemo_ext.system.user_code import load_object

STALE_TRUST_REGION = 0.2
_GSPO = {"clip_low": 3e-4, "clip_high": 4e-4, "loss_mean": "sequence"}
PRESETS: dict[str, dict[str, Any]] = {
    "gspo": _GSPO | {"ratio": "sequence"},
    "gspo_token": _GSPO | {"ratio": "sequence_token"},
    "dapo": {"clip_high": 0.28, "dynamic_sampling": 8},
    "dr_grpo": {"normalize_advantages": False, "loss_mean": "constant"},
    "cispo": {"clip": "weight", "clip_low": 1.0, "clip_high": 4.0},
    "dppo": {"clip": "weight", "clip_low": 1.0, "clip_high": 4.0, "old_logprobs": "sampler", "trust_region": 0.2},
    "spo": {"clip_high": 0.28, "dual_clip": 10.0},
}


class AlgorithmSettings(Section):
    """How rewards become advantages, and advantages a loss."""

    name: Literal["grpo", "gspo", "gspo_token", "dapo", "dr_grpo", "cispo", "dppo", "spo", "distill", "sft", "dpo"] = (
        "grpo"
    )
    """Each name changes some of the defaults below; see [algorithms](algorithms.md)."""
    prompts_per_step: PositiveInt = 32
    """Rows drawn each step."""
    group_size: PositiveInt = 8
    """Answers sampled for each prompt. SFT and SPO ignore it."""
    mini_batches: PositiveInt = 1
    """Optimizer updates each step, each on a share of the prompts."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What is subtracted from a reward: the mean of its group, or of the others in it."""
    normalize_advantages: bool | Literal["mean"] = True
    """Divide by the standard deviation of the group's rewards, or by [their mean](algorithms.md#exploration)."""
    ratio: Literal["token", "sequence", "sequence_token"] = "token"
    """The policy ratio: each token's, the answer's (GSPO), or the answer's with each token's gradient."""
    clip: Literal["objective", "weight"] = "objective"
    """Clip as PPO does, which drops a clipped token's gradient, or clip only its weight (CISPO)."""
    clip_low: Fraction = 0.2
    """The ratio is clipped at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """Where the advantage is negative, the ratio counts for at most this. `clip: weight` has its own bound."""
    loss_mean: Literal["token", "sequence", "constant"] = "token"
    """Whether every token counts equally, or every answer, or the sum is divided by the length limit."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL penalty towards the starting model. At 0 no reference model is built."""
    kl_cap: PositiveFloat | None = 10.0
    """A token's KL term is cut off here, and has no gradient beyond. `null` leaves it unbounded."""
    entropy_coef: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    old_logprobs: Literal["trainer", "sampler"] = "trainer"
    """Whose log-probs the ratio is taken against: the trainer's as the step began, or the sampler's."""
    trust_region: Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] | None = "auto"
    """How far training may [move a token's probability](asynchrony.md#the-loss) from the sampler's. `null` is off."""
    importance_sampling: Literal["none", "token", "sequence"] = "none"
    """Weigh each token or answer by the trainer's probability over the sampler's. With stale answers, `token`."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """Where that weight is truncated."""
    dynamic_sampling: NonNegativeInt = 0
    """Most extra batches to generate in a step, to replace groups whose answers all score alike."""
    spo_first_samples: NonNegativeInt = 8
    """Answers that estimate a prompt's value when SPO first draws it."""
    advantage: str | None = None
    """[Your own](algorithms.md#your-own-advantage), as `file.py:name` or `package.module:name`."""
    advantage_options: dict[str, Any] = {}
    """Keyword arguments for it."""
    loss: str | None = None
    """[Your own](algorithms.md#your-own-loss), likewise. It takes the place of the ratio and the clip."""
    loss_options: dict[str, Any] = {}
    """Keyword arguments for it."""
    loss_skips_zero_advantages: bool = False
    """Leave out the answers whose advantage is 0, as the built-in losses do, unless another term needs them."""
    dpo_beta: PositiveFloat = 0.1
    """For DPO, the scale of a pair's margin."""
    dpo_sft_coef: NonNegativeFloat = 0.0
    """For DPO, the weight of an SFT term on the chosen answers, as in MPO."""

    @property
    def is_rl(self) -> bool:
        """Whether it learns from the policy's own answers, as all but SFT and DPO do."""
        return self.name not in ("sft", "dpo")

    @property
    def takes_pairs(self) -> bool:
        """Whether a row is a chosen and a rejected answer."""
        return self.name == "dpo"

    def loss_reads(self, column: str) -> bool:
        """Whether the user's loss names it. This imports the function."""
        if self.loss is None:
            return False
        function = load_object(self.loss, "loss", {})
        return callable(function) and column in inspect.signature(function).parameters

    @property
    def needs_reference(self) -> bool:
        """Whether the starting model scores every batch."""
        return bool(self.kl_coef) or self.takes_pairs or self.loss_reads("reference_logprobs")

    @property
    def needs_old_logprobs(self) -> bool:
        """Whether a step's later updates do."""
        if self.loss is None:
            return self.is_rl
        return self.loss_reads("old_logprobs") or (self.is_rl and self.importance_sampling != "none")

    @property
    def answers(self) -> int:
        """Trajectories for each prompt."""
        return {"sft": 1, "spo": 1, "dpo": 2}.get(self.name, self.group_size)

    @property
    def old_passes(self) -> int:
        """The mini-batches of a step whose old log-probs the trainer must compute. The first update's are its own."""
        return self.mini_batches - 1 if self.needs_old_logprobs and self.old_logprobs == "trainer" else 0

    @property
    def averages_advantages(self) -> bool:
        """Whether an answer's tokens all get the same gradient, as with GSPO's one ratio for the answer."""
        return self.loss is None and self.ratio == "sequence" and self.clip == "objective"

    @property
    def corrects_for_the_sampler(self) -> bool:
        """Whether the loss allows for a sampler that differs from the trainer."""
        if self.importance_sampling != "none" or self.loss_reads("sampler_logprobs"):
            return True
        return self.old_logprobs == "sampler" and self.needs_old_logprobs

    @model_validator(mode="before")
    @classmethod
    def _with_the_names_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = PRESETS.get(str(given.get("name")), {}) | given
        return {"dual_clip": None} | given if given.get("clip") == "weight" else given

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        if self.mini_batches > self.prompts_per_step:
            raise ValueError(f"mini_batches ({self.mini_batches}) is above prompts_per_step ({self.prompts_per_step})")
        if self.dynamic_sampling and (self.answers == 1 or not self.is_rl):
            raise ValueError("dynamic_sampling needs groups of several answers")
        if self.normalize_advantages == "mean" and (self.answers == 1 or not self.is_rl):
            raise ValueError("normalize_advantages=mean needs groups of several answers")
        if self.dual_clip and self.clip == "weight":
            raise ValueError("dual_clip needs clip=objective")
        return self

    @model_validator(mode="after")
    def _every_key_is_used(self) -> Self:
        for key in ("advantage", "loss"):
            if getattr(self, f"{key}_options") and not getattr(self, key):
                raise ValueError(f"{key}_options needs algorithm.{key}")
        if self.advantage and self.name in ("sft", "dpo", "spo", "distill"):
            raise ValueError(f"advantage needs groups with rewards, which {self.name} does not learn from")
        if self.takes_pairs and (self.loss or self.kl_coef or self.entropy_coef):
            raise ValueError("dpo has a loss of its own for each pair, and takes no loss, kl_coef or entropy_coef")
        if self.dpo_sft_coef and not self.takes_pairs:
            raise ValueError("dpo_sft_coef needs name=dpo")
        return self
