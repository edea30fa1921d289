"""The Qwen3.5 and 3.6 family, dense and mixture-of-experts, with Gated DeltaNet and gated attention layers."""

from nemo_ext.models.qwen3_5.family import Qwen35, Qwen35Moe

__all__ = ["Qwen35", "Qwen35Moe"]
