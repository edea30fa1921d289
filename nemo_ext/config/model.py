"""The keys that choose the model, and what of it trains."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat
from pydantic import model_validator as check_section

from nemo_ext.config.section import Section


class Lora(Section):
    """Low-rank adapters, which train in place of the model's own weights."""

    rank: NonNegativeInt = 0
    """Above 0, only adapters of this rank train."""
    alpha: PositiveFloat = 32
    """An adapter's product is scaled by this over the rank."""
    targets: list[Literal["attention", "mlp"]] = Field(default=["attention", "mlp"], min_length=1)
    """The decoder's matrices that get adapters. `mlp` includes each expert."""


class Model(Section):
    """The checkpoint to start from, how it is built, and which of its parts train."""

    path: str = Field(min_length=1)
    """A Hugging Face folder or hub name."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Weights and activations. Gradients and master weights are always fp32."""
    freeze: list[Literal["vision", "projector", "router"]] = []
    """Parts that do not train."""
    lora: Lora = Lora()
    keep_tower_output: bool = False
    """Keep a frozen tower's output for every image on the host, for the whole run. For small datasets."""
    expert_layout: Literal["released", "transformers"] | None = None
    """How the checkpoint stores experts. Needed only when their matrices are square."""
    provider: Literal["direct", "bridge"] = "direct"
    """Build the model directly on Megatron-Core, or through our Megatron-Bridge provider."""
    layers: Literal["auto", "transformer_engine", "local"] = "auto"
    """Megatron's layer spec. `auto` takes Transformer Engine's on GPUs where it is installed."""

    @check_section(mode="after")
    def _only_a_frozen_tower_is_kept(self) -> Self:
        if self.keep_tower_output and "vision" not in self.frozen:
            raise ValueError("keep_tower_output needs vision in model.freeze, or LoRA")
        return self

    @property
    def frozen(self) -> set[str]:
        """The parts whose own weights do not train: with LoRA, all of them."""
        return {"vision", "projector", "router", "decoder"} if self.lora.rank else set(self.freeze)

    @property
    def dtype_bytes(self) -> int:
        """The size of one weight or activation."""
        return 2 if self.dtype == "bfloat16" else 4
