"""Qwen3.5 and 3.6, dense or with experts: mostly Gated DeltaNet, with gated attention in some layers."""

from nemo_ext.models.qwen3_5.family import Qwen35, Qwen35Moe

__all__ = ["Qwen35", "Qwen35Moe"]
