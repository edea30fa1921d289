"""A prompt as vLLM takes it."""

from collections import defaultdict
from typing import Any

import PIL.Image

from nemo_ext.config.data import Data
from nemo_ext.core.trajectory import Image, Trajectory, Video
from nemo_ext.data.videos import VllmVideoInput
from nemo_ext.models.pretrained import Pretrained


class VllmPrompts:
    """vLLM expands each placeholder itself, and would expand an expanded prompt again."""

    def __init__(self, model: Pretrained, settings: Data) -> None:
        self._model, self._videos = model, model.chat.video_reader(settings)

    def of(self, prompt: Trajectory) -> dict[str, Any]:
        """With its images and videos, under names that vLLM's caches go by."""
        ids: list[int] = []
        media: dict[str, list[Any]] = defaultdict(list)
        names: dict[str, list[str]] = defaultdict(list)
        done = 0
        for span in prompt.images:
            given = self._given(span.image)
            ids += prompt.token_ids[done : span.start].tolist() + given.token_ids
            media[given.modality] += given.items
            names[given.modality] += [f"{span.image.key}/{number}" for number in range(len(given.items))]
            done = span.stop
        ids += prompt.token_ids[done:].tolist()
        if not media:
            return {"prompt_token_ids": ids}
        return {"prompt_token_ids": ids, "multi_modal_data": dict(media), "multi_modal_uuids": dict(names)}

    def _given(self, image: Image) -> VllmVideoInput:
        if isinstance(image, Video):
            assert self._videos is not None
            return self._videos.for_vllm(image)
        return VllmVideoInput([self._model.vision_family.image_token_id], "image", [PIL.Image.fromarray(image.pixels)])
