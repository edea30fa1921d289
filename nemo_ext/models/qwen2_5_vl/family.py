"""The model family class for Qwen2.5-VL."""

from typing import Any

import numpy as np

from nemo_ext.config.data import Data
from nemo_ext.core.trajectory import Image, Trajectory, Video
from nemo_ext.data.grounding import BoxFormat
from nemo_ext.data.tokenizer import Tokenizer
from nemo_ext.data.videos import VideoReader
from nemo_ext.models.qwen2_vl.family import Qwen2VL, shrink_qwen_decoder
from nemo_ext.models.qwen2_vl.positions import PositionBlock, image_position_blocks, mrope_positions
from nemo_ext.models.qwen2_vl.videos import EvenlySpacedVideoReader, pair_seconds


class Qwen25VL(Qwen2VL):
    """The Qwen2.5-VL model family.

    Unlike Qwen2-VL, its vision tower has gated MLPs and windowed attention, and its bounding boxes are in pixels.
    """

    box_format = BoxFormat(frame=None)

    def _vision_sizes(self, vision: Any) -> dict[str, int]:
        return {
            "hidden": vision.hidden_size,
            "mlp_width": 2 * vision.intermediate_size,  # doubled because the MLP is gated
            "window": (vision.window_size // vision.patch_size) ** 2,
            "windowed_layers": vision.depth - len(vision.fullatt_block_indexes),
        }

    def _tower_class(self) -> Any:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        return Qwen2_5_VisionTransformerPretrainedModel

    def video_reader(self, tokenizer: Tokenizer, settings: Data) -> VideoReader:
        return EvenlySpacedVideoReader(tokenizer, settings, self.config)

    def positions(self, trajectory: Trajectory) -> np.ndarray:
        """Returns the multimodal RoPE position ids of a trajectory's tokens, as [3, tokens].

        The positions of text after a video match vLLM and transformers' first releases of this model. Later releases of
        transformers resume the text at an earlier position.
        """
        return mrope_positions(trajectory, self._blocks)

    def _blocks(self, image: Image) -> list[PositionBlock]:
        """Returns the relative positions of an image's or a video's tokens. A video's time axis follows real time."""
        if not isinstance(image, Video):
            return image_position_blocks(image)
        spread = np.indices((image.part_count, *image.grid)).reshape(3, -1)
        spread[0] = spread[0] * (pair_seconds(image) * self.config.vision_config.tokens_per_second)
        return [(0, spread)]

    @staticmethod
    def shrink(config: dict[str, Any]) -> None:
        shrink_qwen_decoder(config, sections=[4, 6, 6])
        vision = config["vision_config"]
        vision |= {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
        vision["fullatt_block_indexes"] = [1]
