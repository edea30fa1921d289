"""Qwen3, dense or with experts: text alone."""

from nemo_ext.models.qwen3.family import Qwen3, Qwen3Moe

__all__ = ["Qwen3", "Qwen3Moe"]
