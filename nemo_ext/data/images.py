"""Resizes images. This is the only resize: engine and trainer get its pixels."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Image
from nemo_ext.data.sample import ImageSize


class ImageResizer(ABC):
    """The checkpoint's own geometry and filter, within the recipe's pixel limits. Each family has one."""

    token_side: int  # pixels
    multiple: int  # that each side of a resized image is
    takes_own_sizes = False  # whether an image may ask for a size of its own

    def __call__(self, picture: PIL.Image.Image, size: ImageSize | None = None) -> Image:
        images = torch.from_numpy(np.array(self._prepared(picture))).permute(2, 0, 1)[None].contiguous()
        return self.as_it_is(self._resized(images, size)[0].permute(1, 2, 0).contiguous().numpy())

    def as_it_is(self, picture: PIL.Image.Image | np.ndarray) -> Image:
        """For a picture that has been resized before."""
        pixels = np.asarray(picture)
        height, width, _ = pixels.shape
        if height % self.multiple or width % self.multiple:
            raise UserError(f"a saved image of {width} x {height} is not a whole number of this model's tokens")
        key = f"{height}x{width}:{hashlib.sha256(pixels.data).hexdigest()}"
        grid = height // self.token_side, width // self.token_side
        return Image(key, pixels, grid, self._layout(height, width))

    def _prepared(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        return picture

    @abstractmethod
    def _resized(self, images: Tensor, size: ImageSize | None) -> Tensor:
        """Both are uint8 [1, 3, height, width]."""

    def _layout(self, height: int, width: int) -> np.ndarray | None:
        return None

    @abstractmethod
    def describe_in(self, processor_config: dict[str, Any]) -> None:
        """Make a saved processor resize as this does."""

    @abstractmethod
    def vllm_options(self) -> dict[str, Any]:
        """Stops vLLM's processor from changing the images again, and tells it the largest to reserve memory for."""
