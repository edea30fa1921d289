"""Defines the interface by which a model family resizes images.

Images are resized only here. The inference engine and the trainer both receive the resulting pixels.
"""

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
    """The base class that resizes an image for a model. Each vision-language model family has a subclass.

    The subclass uses the same size rules and resampling filter as the checkpoint's image processor, within the recipe's
    pixel limits.
    """

    token_side: int  # the side, in pixels, of the square that one image token covers
    multiple: int  # the height and width of a resized image are multiples of this
    accepts_size_options = False  # whether a row's resizing options for an image are applied

    def __call__(self, picture: PIL.Image.Image, size: ImageSize | None = None) -> Image:
        """Resizes an RGB image for the model. `size` holds any resizing options that the row gives for it."""
        images = torch.from_numpy(np.array(self._prepared(picture))).permute(2, 0, 1)[None].contiguous()
        return self.from_resized(self._resized(images, size)[0].permute(1, 2, 0).contiguous().numpy())

    def from_resized(self, picture: PIL.Image.Image | np.ndarray) -> Image:
        """Wraps pixels that already have their final size in an `Image`, with its hash, token grid and token layout.

        Raises `UserError` if the height or the width is not a multiple of `self.multiple`, and so is not a whole number
        of tokens.
        """
        pixels = np.asarray(picture)
        height, width, _ = pixels.shape
        if height % self.multiple or width % self.multiple:
            raise UserError(f"a saved image of {width} x {height} is not a whole number of this model's tokens")
        key = f"{height}x{width}:{hashlib.sha256(pixels.data).hexdigest()}"
        grid = height // self.token_side, width // self.token_side
        return Image(key, pixels, grid, self._layout(height, width))

    def _prepared(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        """Returns the image as it should be before resizing. A subclass may override this, for example to pad it."""
        return picture

    @abstractmethod
    def _resized(self, images: Tensor, size: ImageSize | None) -> Tensor:
        """Resizes one image to its final size. The input and the result are both uint8 [1, 3, height, width]."""

    def _layout(self, height: int, width: int) -> np.ndarray | None:
        """Returns the token ids of an image of this size, for a model that puts marker tokens among its image tokens.

        `FEATURE` stands for each token that the vision tower fills. Returns None if there are no markers.
        """
        return None

    @abstractmethod
    def update_processor_config(self, processor_config: dict[str, Any]) -> None:
        """Writes this resizer's size limits into an image processor's config, in place.

        The processor of an exported checkpoint then resizes images in the same way.
        """

    @abstractmethod
    def vllm_options(self) -> dict[str, Any]:
        """Returns the options for vLLM's image processor.

        The options stop vLLM from resizing the images again, and tell it the largest image to reserve memory for.
        """
