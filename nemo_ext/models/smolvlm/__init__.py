"""The SmolVLM family (the Idefics3 architecture), which splits images into square tiles and has a Llama decoder."""

from nemo_ext.models.smolvlm.family import SmolVLM, SmolVLM2

__all__ = ["SmolVLM", "SmolVLM2"]
