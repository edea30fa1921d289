"""What differs between model families. The decoder, packing, trainer and loop know only this interface."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from nemo_ext.config.data import Data
from nemo_ext.config.shape import Attention, DecoderShape, Mixer
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Image, Trajectory
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.grounding import BoxForm
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.tokenizer import Tokenizer
from nemo_ext.data.videos import VideoReader
from nemo_ext.models.decoder_rows import decoder_rows
from nemo_ext.models.table import ExpertFiles, Row, vision_rows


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

    def tokens_of(self, pixels: float | None) -> float:
        """Those of a picture of this size; None is any size."""
        return (pixels or math.inf) / self.pixels_per_token if self.layers else 0


class Family(ABC):
    """Bound to one transformers config. Raises UserError for a config that it cannot train."""

    decoder_prefix: str  # in the released files
    expert_files = ExpertFiles.INPUTS_FIRST
    gpu_packages: tuple[str, ...] = ()  # that its layers need there
    vision_shape = VisionShape(layers=0, hidden=0, mlp_width=0, patches_per_token=0, pixels_per_token=0)
    placeholder_ids: tuple[int, ...] = ()  # stand for pictures or video, so the policy must never sample them

    def __init__(self, config: Any) -> None:
        self.config, self.text = config, config.get_text_config()
        self._require_supported()
        particulars = self._decoder_particulars()
        if "mlp_width" not in particulars:
            particulars["mlp_width"] = self.text.intermediate_size
        self.shape = DecoderShape(
            mixers=self._mixers(),
            hidden=self.text.hidden_size,
            vocab=self.text.vocab_size,
            norm_eps=self.text.rms_norm_eps,
            is_tied=bool(config.tie_word_embeddings),
            **particulars,
        )

    def _require_supported(self) -> None:
        text = self.text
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

    def _attention(self) -> Attention:
        text = self.text
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return Attention(text.num_attention_heads, text.num_key_value_heads, head_size)

    def _mixers(self) -> tuple[Mixer, ...]:
        """What each layer is."""
        return (self._attention(),) * self.text.num_hidden_layers

    def _decoder_particulars(self) -> dict[str, Any]:
        """Further arguments of its `DecoderShape`."""
        return {}

    # Weights

    @staticmethod
    def auto_class() -> Any:
        """The class of transformers that builds the whole model."""
        return transformers.AutoModelForCausalLM

    def weight_table(self) -> list[Row]:
        """How the checkpoint's tensors correspond to Megatron's."""
        return decoder_rows(self.shape, self.decoder_prefix)

    def name_in_memory(self, tensor: str) -> str:
        """What transformers calls a released tensor once it is loaded."""
        return tensor

    def part_of(self, parameter: str) -> str:
        """Which part of the model a Megatron parameter is in, by the names that `model.freeze` uses."""
        return "router" if ".router." in parameter else "decoder"

    @staticmethod
    @abstractmethod
    def shrink(config: dict[str, Any]) -> None:
        """Edit a config.json down to a model that trains on a CPU."""

    def adjust_random_weights(self, weights: dict[str, Tensor]) -> None:  # noqa: B027 - most need nothing
        """In place, where transformers' own would make a tiny model that cannot learn."""

    # Positions

    def positions(self, trajectory: Trajectory) -> np.ndarray:
        """[axes, tokens]"""
        return np.arange(len(trajectory))[None]

    @property
    def rotary_size(self) -> int:
        """How much of each head turns."""
        return int(self.shape.attention.head_size * self.text.rope_parameters.get("partial_rotary_factor", 1))

    def rotary_axes(self) -> list[int]:
        """The axis that turns each frequency."""
        return [0] * (self.rotary_size // 2)

    def rotary_angles(self, positions: Tensor) -> Tensor:
        """[tokens, rotary size], in fp32."""
        theta, size = self.text.rope_parameters["rope_theta"], self.rotary_size
        frequencies = 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        return (positions[self.rotary_axes()].T.float() * frequencies.to(positions.device)).repeat(1, 2)

    def chat(self, tokenizer: Tokenizer) -> ChatEncoder:
        """What turns its conversations into ids."""
        return ChatEncoder(tokenizer)


class VisionFamily(Family):
    """One with a tower before its decoder."""

    vision_prefix: str
    projector_prefixes: tuple[str, ...]  # parameters of the vision module that belong to the projector
    box_form: BoxForm | None = None  # None: it was taught none

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.image_token_id = int(config.image_token_id)

    @staticmethod
    def auto_class() -> Any:
        return transformers.AutoModelForImageTextToText

    def weight_table(self) -> list[Row]:
        with torch.device("meta"):
            vision = self.build_vision()
        return vision_rows(vision, self.vision_prefix) + super().weight_table()

    def part_of(self, parameter: str) -> str:
        if parameter.startswith("vision."):
            return "projector" if parameter.removeprefix("vision.").startswith(self.projector_prefixes) else "vision"
        return super().part_of(parameter)

    def chat(self, tokenizer: Tokenizer) -> ChatEncoder:
        return ChatEncoder(tokenizer, self.image_token_id, self.resizer, self.box_form, self.video_reader)

    def video_reader(self, tokenizer: Tokenizer, settings: Data) -> VideoReader | None:
        """None for a family that takes no video."""
        return None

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


def expert_sizes(text: Any) -> dict[str, Any]:
    """The arguments of a `DecoderShape` that describe routed experts, from a decoder's config."""
    return {"experts": text.num_experts, "top_k": text.num_experts_per_tok, "mlp_width": text.moe_intermediate_size}


def shrink_experts(text: dict[str, Any]) -> None:
    """In the decoder's part of a config.json. Their matrices must not be square."""
    text.pop("num_local_experts", None)
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}


def shrink_decoder(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the decoder's part of the config. vLLM wants heads of 32, and widths in multiples of 32."""
    text = config.get("text_config", config)
    text.pop("layer_types", None)
    text |= {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 256}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    return text
