"""Resizes images. This is the only resize: engine and trainer get its pixels."""

import hashlib
from typing import Any

import numpy as np
import PIL.Image
import torch
from transformers.image_utils import SizeDict

from nemo_ext.errors import UserError
from nemo_ext.trajectory import Image

_MAX_ASPECT = 200  # Qwen's processors refuse anything thinner


class ImageResizer:
    """The checkpoint's own geometry and filter, within the recipe's pixel limits."""

    def __init__(self, processor: Any, min_pixels: int | None = None, max_pixels: int | None = None) -> None:
        self._processor = processor
        self._token_side = processor.patch_size * processor.merge_size
        # A limit from the recipe wins over the checkpoint's opposite one.
        self.max_pixels = max_pixels or max(processor.size["longest_edge"], min_pixels or 0)
        self.min_pixels = min_pixels or min(processor.size["shortest_edge"], self.max_pixels)
        if self.max_pixels < self._token_side**2:
            raise UserError(f"data.max_pixels={max_pixels} is below the {self._token_side**2} pixels of one token")

    def __call__(self, picture: PIL.Image.Image) -> Image:
        least_side = -(-max(picture.size) // _MAX_ASPECT)
        if min(picture.size) < least_side:
            canvas = PIL.Image.new("RGB", (max(picture.width, least_side), max(picture.height, least_side)), "white")
            canvas.paste(picture)
            picture = canvas
        resized = self._processor.resize(
            images=torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None].contiguous(),
            size=SizeDict(shortest_edge=self.min_pixels, longest_edge=self.max_pixels),
            resample=self._processor.resample,
            factor=self._token_side,
        )
        return self.as_it_is(resized[0].permute(1, 2, 0).contiguous().numpy())

    def as_it_is(self, picture: PIL.Image.Image | np.ndarray) -> Image:
        """For a picture that has been resized before."""
        pixels = np.asarray(picture)
        height, width, _ = pixels.shape
        if height % self._token_side or width % self._token_side:
            raise UserError(f"a saved image of {width} x {height} is not a whole number of this model's tokens")
        key = f"{height}x{width}:{hashlib.sha256(pixels.data).hexdigest()}"
        return Image(key, pixels, (height // self._token_side, width // self._token_side))

    def describe_in(self, processor_config: dict[str, Any]) -> None:
        """Make a saved processor resize as this does."""
        processor_config["size"] = {"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels}
        for older_key in ("min_pixels", "max_pixels"):
            processor_config.pop(older_key, None)


def smallest_image(processor: Any) -> Image:
    return ImageResizer(processor, min_pixels=1)(PIL.Image.new("RGB", (1, 1)))
