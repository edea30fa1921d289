"""The Qwen3-VL family, dense and mixture-of-experts, with DeepStack, interleaved multimodal RoPE and QK norm."""

from nemo_ext.models.qwen3_vl.family import Qwen3VL, Qwen3VLMoe

__all__ = ["Qwen3VL", "Qwen3VLMoe"]
