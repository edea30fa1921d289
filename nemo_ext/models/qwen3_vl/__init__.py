"""Qwen3-VL-MoE: DeepStack, interleaved mRoPE, QK norm and top-k routing."""

from nemo_ext.models.qwen3_vl.family import Qwen3VLMoe

__all__ = ["Qwen3VLMoe"]
