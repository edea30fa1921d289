"""Qwen2-VL: images at their own resolution, and three-axis positions. The later Qwen families build on it."""

from nemo_ext.models.qwen2_vl.family import Qwen2VL

__all__ = ["Qwen2VL"]
