"""Video input for SmolVLM2.

In the prompt, a video is a sentence that gives its number of frames and its duration. Each frame then follows as a
timestamp and one image tile.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL.Image import Image as Picture
from transformers.image_utils import SizeDict

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Video
from nemo_ext.data.sample import VideoOptions
from nemo_ext.data.tokenizer import Tokenizer
from nemo_ext.data.videos import Frames, VideoReader, VllmVideoInput
from nemo_ext.models.smolvlm.images import TileResizer

_TIME_TOKENS, _SENTENCE_TOKENS = 16, 40  # upper bounds for one frame's timestamp, and for the opening sentence


class SmolVLMVideoReader(VideoReader):
    """Reads videos for SmolVLM2, resizing each frame to one tile.

    Every frame takes the same number of tokens, so the only way to fit a token budget is to sample fewer frames.
    """

    def __init__(self, tokenizer: Tokenizer, settings: Data, token_side: int, image_token_id: int) -> None:
        super().__init__(settings)
        self._tokenizer, self._processor, self._placeholder = tokenizer, tokenizer.video_processor(), image_token_id
        resizer = TileResizer(tokenizer, token_side, None)
        self._tile = resizer.from_resized(np.zeros((resizer.multiple, resizer.multiple, 3), np.uint8))
        self.fps = self._processor.fps or 1

    def max_frames_for(self, tokens: int) -> int:
        fitting = (tokens - _SENTENCE_TOKENS) // (self._tile.tokens + _TIME_TOKENS)
        return min(fitting, self._processor.num_frames or fitting)

    def _resized(self, pictures: Iterable[Picture], count: int, own: VideoOptions, tokens: int) -> np.ndarray:
        processor, frames = self._processor, []
        size = SizeDict(**dict(processor.size))
        for picture in pictures:
            frame = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
            frames.append(processor.resize(frame, size, resample=processor.resample)[0].permute(1, 2, 0))
        return torch.stack(frames).numpy()

    def from_resized(self, frames: Frames) -> Video:
        from num2words import num2words
        from transformers.models.smolvlm import video_processing_smolvlm as wording

        if frames.pixels.shape[1:] != self._tile.pixels.shape:
            raise UserError("a saved video's frames are not the size of this model's tiles")
        stamps = [f"{time // 60_000:02}:{time // 1000 % 60:02}" for time in frames.milliseconds]
        first, *others = (wording.FRAME_TIMESTAMP_MESSAGE.format(timestamp=stamp) for stamp in stamps)
        assert self._tile.layout is not None
        layout = self._tile.layout.tolist()
        for line in others:
            layout += self._tokenizer.encode(line) + self._tile.layout.tolist()
        length = timedelta(seconds=frames.clip_milliseconds // 1000)
        sentence = wording.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(len(stamps)), video_duration=length)
        return Video(
            frames.key,
            frames.pixels,
            self._tile.grid,
            np.array(layout),
            placeholder=self._placeholder,
            milliseconds=frames.milliseconds,
            clip_milliseconds=frames.clip_milliseconds,
            text=sentence + first + self._tokenizer.decode([self._placeholder]) + wording.DEFAULT_MEDIA_OUTTRO,
        )

    def for_vllm(self, video: Video) -> VllmVideoInput:
        """Converts a video into one image for each frame, because vLLM accepts only images for this model."""
        ids, tile = video.token_ids(self._placeholder), self._tile
        for start in reversed(video.feature_positions[:: tile.features] - tile.feature_positions[0]):
            ids[start : start + tile.tokens] = [self._placeholder]
        return VllmVideoInput(ids, "image", [PIL.Image.fromarray(frame) for frame in video.pixels])

    def vllm_arguments(self, image_options: dict[str, Any], images: int, videos: int) -> dict[str, Any]:
        frames = self._settings.max_frames or max(self.max_frames_for(self._most_tokens), 1)
        options = image_options | {"do_resize": False}  # otherwise vLLM would enlarge a frame to several tiles
        return {"limit_mm_per_prompt": {"image": images + videos * frames}, "mm_processor_kwargs": options}
