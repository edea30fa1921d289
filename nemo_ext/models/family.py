"""What differs between model families. The decoder, packing, trainer and loop know only this interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from nemo_ext.config.layout import DecoderShape
from nemo_ext.models.table import Row
from nemo_ext.trajectory import Image, Trajectory


@dataclass(frozen=True)
class VisionShape:
    layers: int
    hidden: int
    mlp_width: int
    patches_per_token: int
    pixels_per_token: int


class Family(ABC):
    """Bound to one transformers config. Raises UserError for a config that it cannot train."""

    shape: DecoderShape
    vision_shape: VisionShape
    image_token_id: int
    placeholder_ids: tuple[int, ...]  # stand for pictures or video, so the policy must never sample them
    projector_prefixes: tuple[str, ...]  # parameters of the vision module that belong to the projector

    def __init__(self, config: Any) -> None:
        self.config = config

    def part_of(self, parameter: str) -> str:
        """Which part of the model a Megatron parameter is in, by the names that `model.freeze` uses."""
        if parameter.startswith("vision."):
            return "projector" if parameter.removeprefix("vision.").startswith(self.projector_prefixes) else "vision"
        return "router" if ".router." in parameter else "decoder"

    @abstractmethod
    def positions(self, trajectory: Trajectory) -> np.ndarray:
        """[axes, tokens]"""

    @abstractmethod
    def rotary_angles(self, positions: Tensor) -> Tensor:
        """[tokens, head size], in fp32."""

    @abstractmethod
    def build_vision(self) -> nn.Module:
        """The vision tower with its projector."""

    @abstractmethod
    def vision_of(self, model: Any) -> nn.Module:
        """The same module, out of a transformers model."""

    @abstractmethod
    def vision_inputs(self, processor: Any, images: Sequence[Image]) -> dict[str, Tensor]:
        """The tower's arguments, on the CPU."""

    @abstractmethod
    def run_tower(self, vision: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """[image tokens, ...]: what the projector takes."""

    @abstractmethod
    def project(self, vision: nn.Module, states: Tensor) -> Tensor:
        """[image tokens, 1 + DeepStack levels, hidden]"""

    def vllm_prompt(self, trajectory: Trajectory) -> list[int]:
        """vLLM expands each placeholder itself, and would expand an expanded prompt again."""
        repeats = [index for span in trajectory.images for index in range(span.start + 1, span.stop)]
        return np.delete(trajectory.token_ids, repeats).tolist()

    @abstractmethod
    def vllm_processor_options(self, max_pixels: int) -> dict[str, Any]:
        """Stops vLLM from resizing images again, and tells it the largest to reserve memory for."""

    @abstractmethod
    def weight_table(self) -> list[Row]:
        """How the checkpoint's tensors correspond to Megatron's."""

    @staticmethod
    @abstractmethod
    def shrink(config: dict[str, Any]) -> None:
        """Edit a config.json down to a model that trains on a CPU."""
