"""The model family classes for SmolVLM and SmolVLM2."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Image
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.tokenizer import Tokenizer
from nemo_ext.data.videos import VideoReader
from nemo_ext.models.family import VisionFamily, VisionShape, shrink_decoder
from nemo_ext.models.smolvlm.images import TileResizer
from nemo_ext.models.smolvlm.videos import SmolVLMVideoReader


class Vision(nn.Module):
    """Holds SmolVLM's vision tower and connector (its projector) in one module, under transformers' names for them."""

    def __init__(self, vision_model: nn.Module, connector: nn.Module) -> None:
        super().__init__()
        self.vision_model, self.connector = vision_model, connector


class SmolVLM(VisionFamily):
    """The SmolVLM model family: models of type `idefics3` that have a Llama decoder."""

    projector_prefixes = ("connector.",)
    decoder_prefix, vision_prefix = "model.text_model.", "model."

    def __init__(self, config: Any) -> None:
        if config.text_config.model_type != "llama":
            raise UserError(f"a SmolVLM's decoder must be llama, not {config.text_config.model_type}")
        super().__init__(config)
        vision, self.placeholder_ids = config.vision_config, (self.image_token_id,)
        self._token_side = vision.patch_size * config.scale_factor
        self.vision_shape = VisionShape(
            vision.num_hidden_layers,
            vision.hidden_size,
            vision.intermediate_size,
            patches_per_token=config.scale_factor**2,
            pixels_per_token=self._token_side**2,
            window=(vision.image_size // vision.patch_size) ** 2,
            windowed_layers=vision.num_hidden_layers,
        )

    @staticmethod
    def shrink(config: dict[str, Any]) -> None:
        shrink_decoder(config)
        vision = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        config["vision_config"] |= vision

    def resizer(self, tokenizer: Tokenizer, min_pixels: int | None, max_pixels: int | None) -> ImageResizer:
        return TileResizer(tokenizer, self._token_side, max_pixels)

    def smallest_image(self) -> Image:
        side = self.config.vision_config.image_size
        return Image("blank", np.zeros((side, side, 3), np.uint8), (side // self._token_side,) * 2)

    def build_vision(self) -> nn.Module:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        return Vision(Idefics3VisionTransformer._from_config(self.config.vision_config), Idefics3Connector(self.config))

    def vision_of(self, model: Any) -> nn.Module:
        return Vision(model.model.vision_model, model.model.connector)

    def vision_inputs(self, processor: Any, images: Sequence[Image]) -> dict[str, Tensor]:
        options = {"do_resize": False, "do_image_splitting": True, "do_pad": False, "return_tensors": "pt"}
        pictures = (torch.tensor(image.pixels).permute(2, 0, 1) for image in images)
        tiles = [
            processor([[each]], input_data_format="channels_first", **options)["pixel_values"][0] for each in pictures
        ]
        return {"pixel_values": torch.cat(tiles)}

    def run_tower(self, vision: Any, inputs: dict[str, Tensor]) -> Tensor:
        patches = vision.vision_model(inputs["pixel_values"].to(vision.vision_model.dtype)).last_hidden_state
        return vision.connector.pixel_shuffle(patches, self.config.scale_factor).flatten(0, 1)

    def project(self, vision: Any, states: Tensor) -> Tensor:
        return vision.connector.modality_projection(states)[:, None]


class SmolVLM2(SmolVLM):
    """The SmolVLM2 model family: SmolVLM's architecture under the model type `smolvlm`, with support for video."""

    def video_reader(self, tokenizer: Tokenizer, settings: Data) -> VideoReader:
        return SmolVLMVideoReader(tokenizer, settings, self._token_side, self.image_token_id)

    def build_vision(self) -> nn.Module:
        from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

        return Vision(SmolVLMVisionTransformer._from_config(self.config.vision_config), SmolVLMConnector(self.config))
