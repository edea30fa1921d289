"""The keys of the optimizer, and of how a batch goes through the model."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import model_validator as check_section

from nemo_ext.config.section import Fraction, Section

Recomputed = Literal["attention", "mlp", "activation", "vision"]


class Train(Section):
    """The optimizer, its schedule, and how a batch goes through the model."""

    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear warm-up."""
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    final_lr_fraction: Fraction = 0.1
    """The share of `lr` that the decay reaches on the last step."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's moment decays."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.01
    """Not applied to norms and biases."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradient clipping; 0 turns it off."""
    share_prefix: bool = True
    """Compute shared prompts and images once. `false` packs every sequence whole."""
    micro_batch_tokens: PositiveInt = 8192
    """Computed tokens in a micro-batch. A longer sequence gets one to itself."""
    recompute: bool | list[Recomputed] = False
    """`true` recomputes each layer in the backward pass, and a list only [some parts](speed.md#recompute)."""
    fuse_gradient_accumulation: bool = False
    """Add weights' gradients to their fp32 sums within the matrix product. Needs Transformer Engine."""
    fuse_router: bool = False
    """Choose the experts with one kernel of Transformer Engine's. It cannot replay routes."""
    fp8: bool = False
    """Compute the decoder's matrix products in FP8, scaled by blocks. Needs Transformer Engine."""
    kernels: Literal["triton", "torch"] | None = None
    """What computes log-probs and the loss. By default `triton` on GPUs; a CPU can only interpret it, slowly."""
    bucket_mb: PositiveFloat = 512
    """MiB of weights in transit at a time, for refit and export."""
    optimizer_offload: Fraction = 0.0
    """The share of AdamW's state and work that stays on the host. Needs GPUs."""
    overlap_grad_reduce: bool = False
    """Reduce gradients during the backward pass."""
    overlap_param_gather: bool = False
    """Gather updated weights during the next forward pass. Needs `overlap_grad_reduce`."""
    profile_step: PositiveInt | None = None
    """Record this step's updates with PyTorch's profiler, into `profiles/`."""

    @check_section(mode="after")
    def _overlaps_go_together(self) -> Self:
        if self.overlap_param_gather and not self.overlap_grad_reduce:
            raise ValueError("overlap_param_gather needs overlap_grad_reduce")
        return self

    @property
    def recomputes_layers(self) -> bool:
        """Whether a layer keeps only its input."""
        return self.recompute is True

    def recomputes(self, part: Recomputed) -> bool:
        """Whether this part is recomputed, alone or with its whole layer."""
        return self.recompute if isinstance(self.recompute, bool) else part in self.recompute

    @property
    def bucket_bytes(self) -> int:
        """`bucket_mb`, taken as MiB."""
        return int(self.bucket_mb * 2**20)
