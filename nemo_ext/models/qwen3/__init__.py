"""The text-only Qwen3 family, both dense and mixture-of-experts."""

from nemo_ext.models.qwen3.family import Qwen3, Qwen3Moe

__all__ = ["Qwen3", "Qwen3Moe"]
