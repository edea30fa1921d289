"""The Qwen2.5-VL family, which is Qwen2-VL with windowed attention in the vision tower."""

from nemo_ext.models.qwen2_5_vl.family import Qwen25VL

__all__ = ["Qwen25VL"]
