"""SmolVLM, whose architecture is Idefics3: images in square tiles, before a Llama decoder."""

from nemo_ext.models.smolvlm.family import SmolVLM, SmolVLM2

__all__ = ["SmolVLM", "SmolVLM2"]
