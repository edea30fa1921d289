"""An image keeps its proportions, and each side becomes a whole number of tokens."""

from typing import Any

import PIL.Image
from torch import Tensor
from transformers.image_utils import SizeDict

from nemo_ext.data.images import ImageResizer
from nemo_ext.errors import UserError

_MAX_ASPECT = 200  # Qwen's processors refuse anything thinner


class PatchResizer(ImageResizer):
    def __init__(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> None:
        self._processor = processor
        self.token_side = self.multiple = processor.patch_size * processor.merge_size
        # A limit from the recipe wins over the checkpoint's opposite one.
        self._most = max_pixels or max(processor.size["longest_edge"], min_pixels or 0)
        self._least = min_pixels or min(processor.size["shortest_edge"], self._most)
        if self._most < self.token_side**2:
            raise UserError(f"data.max_pixels={max_pixels} is below the {self.token_side**2} pixels of one token")

    def _prepared(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        least_side = -(-max(picture.size) // _MAX_ASPECT)
        if min(picture.size) >= least_side:
            return picture
        canvas = PIL.Image.new("RGB", (max(picture.width, least_side), max(picture.height, least_side)), "white")
        canvas.paste(picture)
        return canvas

    def _resized(self, images: Tensor) -> Tensor:
        size = SizeDict(shortest_edge=self._least, longest_edge=self._most)
        return self._processor.resize(images=images, size=size, resample=self._processor.resample, factor=self.multiple)

    def describe_in(self, processor_config: dict[str, Any]) -> None:
        processor_config["size"] = {"shortest_edge": self._least, "longest_edge": self._most}
        if {"min_pixels", "max_pixels"} & processor_config.keys():  # older releases read only these
            processor_config |= {"min_pixels": self._least, "max_pixels": self._most}

    def vllm_options(self) -> dict[str, Any]:
        # Rounding up to whole tokens can take an image a little past the limit.
        return {"do_resize": False, "size": {"shortest_edge": 1, "longest_edge": self._most * 5 // 4}}
