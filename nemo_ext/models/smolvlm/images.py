"""Image resizing and token layout for SmolVLM.

An image is scaled to a whole number of square tiles. In the prompt, each tile's tokens follow a marker with its row and
column, and a downscaled copy of the whole image comes last.
"""

import math
from typing import Any

import numpy as np
from torch import Tensor
from transformers.image_utils import SizeDict

from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import FEATURE
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.sample import ImageSize
from nemo_ext.data.tokenizer import Tokenizer

_MAX_TILES = 6  # along one side, because the tokenizer has no row and column markers for more


class TileResizer(ImageResizer):
    """Resizes images for SmolVLM to a whole number of square tiles.

    The longer side is always scaled to the maximum, as in the checkpoint's processor, so `data.min_pixels` has no
    effect.
    """

    def __init__(self, tokenizer: Tokenizer, token_side: int, max_pixels: int | None) -> None:
        self._tokenizer, self._processor = tokenizer, tokenizer.image_processor
        self.token_side, self.multiple = token_side, self._processor.max_image_size["longest_edge"]
        own = self._processor.size["longest_edge"] if self._processor.do_image_splitting else self.multiple
        self._side = min((math.isqrt(max_pixels) if max_pixels else own) // self.multiple, _MAX_TILES) * self.multiple
        if not self._side:
            raise UserError(f"data.max_pixels={max_pixels} is below the {self.multiple**2} pixels of one tile")

    def _resized(self, images: Tensor, size: ImageSize | None) -> Tensor:
        resample = self._processor.resample
        images = self._processor.resize(images, SizeDict(longest_edge=self._side), resample=resample)
        return self._processor.resize_for_vision_encoder(images, self.multiple, resample=resample)

    def _layout(self, height: int, width: int) -> np.ndarray:
        """Returns the token ids for an image of this size: the tiles' markers, and `FEATURE` for each image token."""
        rows, columns, edge = height // self.multiple, width // self.multiple, "<fake_token_around_image>"
        tiles = [(row, column) for row in range(rows) for column in range(columns)] if rows * columns > 1 else []
        markers = []
        for row, column in tiles:
            marker = f"{edge}<row_{row + 1}_col_{column + 1}>"
            if row > 0 and column == 0:
                marker = f"\n{marker}"
            markers.append(marker)
        whole = f"{edge}<global-img>"
        if tiles:
            whole = f"\n\n{whole}"
        features, ids = [FEATURE] * (self.multiple // self.token_side) ** 2, []
        for marker in (*markers, whole):
            ids += self._tokenizer.encode(marker) + features
        return np.array(ids + self._tokenizer.encode(edge))

    def update_processor_config(self, processor_config: dict[str, Any]) -> None:
        processor_config |= self.vllm_options()

    def vllm_options(self) -> dict[str, Any]:
        # The images already have this size, so vLLM's resize leaves them unchanged.
        return {"size": {"longest_edge": self._side}, "do_image_splitting": True}
