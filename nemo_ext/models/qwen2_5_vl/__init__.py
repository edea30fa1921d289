"""Qwen2.5-VL: Qwen2-VL with a tower that attends within windows."""

from nemo_ext.models.qwen2_5_vl.family import Qwen25VL

__all__ = ["Qwen25VL"]
