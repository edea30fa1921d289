"""The Qwen2-VL family, with dynamic image resolution and multimodal RoPE. Later Qwen vision families build on it."""

from nemo_ext.models.qwen2_vl.family import Qwen2VL

__all__ = ["Qwen2VL"]
