"""SmolVLM, whose architecture is Idefics3: images in square tiles, before a Llama decoder."""

from nemo_ext.models.smolvlm.family import SmolVLM

__all__ = ["SmolVLM"]
