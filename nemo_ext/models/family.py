"""What differs between model families. The decoder, packing, trainer and loop know only this interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nemo_ext.config.layout import DecoderShape
from nemo_ext.data.grounding import BoxForm
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.tokenizer import Tokenizer
from nemo_ext.errors import UserError
from nemo_ext.models.table import Row, decoder_rows, vision_rows
from nemo_ext.trajectory import Image, Trajectory


@dataclass(frozen=True)
class VisionShape:
    """The tower's sizes, for estimates of memory and arithmetic."""

    layers: int
    hidden: int
    mlp_width: int
    patches_per_token: int
    pixels_per_token: int
    window: int = 0  # the patches that each one attends to, in the layers where that is not the whole image
    windowed_layers: int = 0


class Family(ABC):
    """Bound to one transformers config. Raises UserError for a config that it cannot train."""

    shape: DecoderShape
    vision_shape: VisionShape
    placeholder_ids: tuple[int, ...]  # stand for pictures or video, so the policy must never sample them
    projector_prefixes: tuple[str, ...]  # parameters of the vision module that belong to the projector
    decoder_prefix: str  # in the released files
    vision_prefix: str
    box_form: BoxForm | None = None  # None: it was taught none

    def __init__(self, config: Any) -> None:
        self.config, self.image_token_id = config, int(config.image_token_id)

    def _decoder_shape(self, **particulars: Any) -> DecoderShape:
        text = self.config.text_config
        unsupported = {
            "attention_bias": getattr(text, "attention_bias", False),
            "mlp_bias": getattr(text, "mlp_bias", False),
            "use_sliding_window": getattr(text, "use_sliding_window", False),
            "mlp_only_layers": getattr(text, "mlp_only_layers", ()),
            "decoder_sparse_step": getattr(text, "decoder_sparse_step", 1) != 1,
            "hidden_act": text.hidden_act != "silu",
            "rope_type": text.rope_parameters["rope_type"] != "default",
            "quantization_config": getattr(self.config, "quantization_config", None),
        }
        if keys := [key for key, is_set in unsupported.items() if is_set]:
            raise UserError(f"the model's config.json has a value of {', '.join(keys)} that is not supported")
        return DecoderShape(
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_size=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
            vocab=text.vocab_size,
            norm_eps=text.rms_norm_eps,
            is_tied=bool(self.config.tie_word_embeddings),
            **{"mlp_width": text.intermediate_size} | particulars,
        )

    # Weights

    def weight_table(self) -> list[Row]:
        """How the checkpoint's tensors correspond to Megatron's."""
        with torch.device("meta"):
            vision = self.build_vision()
        return vision_rows(vision, self.vision_prefix) + decoder_rows(self.shape, self.decoder_prefix)

    def name_in_memory(self, tensor: str) -> str:
        """What transformers calls a released tensor once it is loaded."""
        return tensor

    def part_of(self, parameter: str) -> str:
        """Which part of the model a Megatron parameter is in, by the names that `model.freeze` uses."""
        if parameter.startswith("vision."):
            return "projector" if parameter.removeprefix("vision.").startswith(self.projector_prefixes) else "vision"
        return "router" if ".router." in parameter else "decoder"

    @staticmethod
    @abstractmethod
    def shrink(config: dict[str, Any]) -> None:
        """Edit a config.json down to a model that trains on a CPU."""

    # Positions

    @abstractmethod
    def positions(self, trajectory: Trajectory) -> np.ndarray:
        """[axes, tokens]"""

    @abstractmethod
    def rotary_axes(self) -> list[int]:
        """The axis that turns each frequency."""

    def rotary_angles(self, positions: Tensor) -> Tensor:
        """[tokens, head size], in fp32."""
        theta, size = self.config.text_config.rope_parameters["rope_theta"], self.shape.head_size
        frequencies = 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        return (positions[self.rotary_axes()].T.float() * frequencies.to(positions.device)).repeat(1, 2)

    # Images

    @abstractmethod
    def resizer(self, tokenizer: Tokenizer, min_pixels: int | None, max_pixels: int | None) -> ImageResizer:
        """What sizes this family's images. A limit of None leaves the checkpoint's own."""

    @abstractmethod
    def smallest_image(self) -> Image:
        """A blank for a rank to encode when it has no image of its own."""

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
        """[features, ...]: what the projector takes."""

    @abstractmethod
    def project(self, vision: nn.Module, states: Tensor) -> Tensor:
        """[features, 1 + DeepStack levels, hidden]"""


def shrink_decoder(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the decoder's part of the config. vLLM wants heads of 32, and widths in multiples of 32."""
    text = config.get("text_config", config)
    text.pop("layer_types", None)
    text |= {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 256}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    return text
