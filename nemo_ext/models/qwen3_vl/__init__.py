"""Qwen3-VL, dense or with experts: DeepStack, interleaved mRoPE and QK norm."""

from nemo_ext.models.qwen3_vl.family import Qwen3VL, Qwen3VLMoe

__all__ = ["Qwen3VL", "Qwen3VLMoe"]
