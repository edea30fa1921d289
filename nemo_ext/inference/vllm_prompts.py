"""Converts a tokenised prompt, with its images and videos, into vLLM's input format."""

from collections import defaultdict
from typing import Any

import PIL.Image

from nemo_ext.config.data import Data
from nemo_ext.core.trajectory import Image, Trajectory, Video
from nemo_ext.data.videos import VllmVideoInput
from nemo_ext.models.pretrained import Pretrained


class VllmPrompts:
    """Converts tokenised prompts into vLLM's inputs, collapsing each image's or video's tokens to its placeholder.

    vLLM expands each placeholder itself, and would expand an already expanded prompt again.
    """

    def __init__(self, model: Pretrained, settings: Data) -> None:
        self._model, self._videos = model, model.chat.video_reader(settings)

    def of(self, prompt: Trajectory) -> dict[str, Any]:
        """Returns vLLM's input for a prompt: its token ids, and any images and videos with their cache keys."""
        ids: list[int] = []
        media: dict[str, list[Any]] = defaultdict(list)
        names: dict[str, list[str]] = defaultdict(list)
        done = 0
        for span in prompt.images:
            media_input = self._media_input(span.image)
            ids += prompt.token_ids[done : span.start].tolist() + media_input.token_ids
            media[media_input.modality] += media_input.items
            names[media_input.modality] += [f"{span.image.key}/{number}" for number in range(len(media_input.items))]
            done = span.stop
        ids += prompt.token_ids[done:].tolist()
        if not media:
            return {"prompt_token_ids": ids}
        return {"prompt_token_ids": ids, "multi_modal_data": dict(media), "multi_modal_uuids": dict(names)}

    def _media_input(self, image: Image) -> VllmVideoInput:
        """Returns the placeholder tokens and the pixels that vLLM takes for one image or video."""
        if isinstance(image, Video):
            assert self._videos is not None
            return self._videos.for_vllm(image)
        return VllmVideoInput([self._model.vision_family.image_token_id], "image", [PIL.Image.fromarray(image.pixels)])
