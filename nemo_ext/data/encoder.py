"""Turns one row into ids, with all that a recipe and a model add to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Trajectory
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.generated import unused_prompts
from nemo_ext.data.grounding import with_objects
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.data.limits import LONGEST_TOKEN
from nemo_ext.data.media import MediaReaders, RowMedia
from nemo_ext.data.sample import Sample, count_characters, why_nothing_to_learn


@dataclass(frozen=True)
class Example:
    """A usable row, both as it was read and as tokens."""

    index: int
    sample: Sample
    tokens: Trajectory
    finder: ImageFinder  # tools work on the pictures as they were before resizing
    rejected: Trajectory | None = None  # of a preference pair

    @property
    def trajectories(self) -> list[Trajectory]:
        """Its conversation, or both of its pair."""
        return [self.tokens] if self.rejected is None else [self.tokens, self.rejected]


class Unusable(UserError):
    """A sound row that is too large, or has nothing to learn from. The message goes on from the row's name."""

    def __init__(self, reason: str, warnings: tuple[str, ...]) -> None:
        super().__init__(reason)
        self.warnings = warnings


class RowEncoder:
    """Encodes rows as prompts to answer, as whole conversations, or as pairs of those."""

    def __init__(
        self,
        settings: Data,
        chat: ChatEncoder,
        *,
        as_prompts: bool,
        as_pairs: bool = False,
        max_images: int | None = None,
        max_videos: int | None = None,
        require: Callable[[Sample], None] = lambda sample: None,
        introduce_tools: Callable[[Sample], Sample] = lambda sample: sample,
    ) -> None:
        """`require` raises a UserError for a row that lacks something which the run needs."""
        self.settings, self.chat, self.readers = settings, chat, MediaReaders(chat, settings)
        self._as_prompts, self.as_pairs = as_prompts, as_pairs
        self._max_images, self._max_videos = max_images, max_videos
        self._require, self._introduce_tools = require, introduce_tools
        chat.resizer(settings)  # refuses the recipe's limits here, and not as a row's fault

    def as_asked(self, sample: Sample, finder: ImageFinder) -> Sample:
        """Without its ids, and so without decoding most pictures."""
        return self._as_asked(sample, RowMedia(finder, self.readers, len(sample.videos)))

    def whole(self, index: int, sample: Sample, finder: ImageFinder) -> Example:
        """However long it is, and whatever it has to learn from."""
        images = RowMedia(finder, self.readers, len(sample.videos))
        sample = self._as_asked(sample, images)
        return Example(index, sample, self._tokens(sample, images), finder)

    def usable(self, index: int, sample: Sample, finder: ImageFinder) -> Example:
        """Raises Unusable if it cannot be trained on, before any great work."""
        images = RowMedia(finder, self.readers, len(sample.videos))
        asked, tokens = self._trainable(sample, images)
        if not sample.rejected:
            return Example(index, asked, tokens, finder)
        _, rejected = self._trainable(replace(sample, messages=sample.rejected), images)
        if tokens.columns or rejected.columns:
            asked = asked.warned("DPO compares whole answers, so a turn's weight above 0 counts as 1")
        return Example(index, asked, _to_the_end(tokens), finder, _to_the_end(rejected))

    def _trainable(self, sample: Sample, images: RowMedia) -> tuple[Sample, Trajectory]:
        sample = self._as_asked(sample, images)
        if reason := self._why_not_worth_encoding(sample, images):
            raise Unusable(reason, sample.warnings)
        tokens = self._tokens(sample, images)
        if len(tokens) > self.settings.max_tokens:
            raise Unusable(self._too_long(f"{len(tokens)} tokens"), sample.warnings)
        if not (self._as_prompts or tokens.target_count):
            raise Unusable("has no assistant turn to learn from", sample.warnings)
        if self.chat.trains_an_empty_thought(tokens):
            sample = sample.warned(
                "a turn without reasoning is trained as an empty thought; if the template has it, "
                "data.template_options.enable_thinking=false trains the answer alone"
            )
        return sample, tokens

    def _as_asked(self, sample: Sample, images: RowMedia) -> Sample:
        refs, settings = sample.image_refs, self.settings
        sample = with_objects(sample, self.chat.box_form, lambda index: images.sizes(refs[index]))
        if not self.as_pairs:
            sample = sample.as_prompt() if self._as_prompts else sample.as_demonstration()
        self._require(sample)
        if sample.is_generated:
            sample = sample.warned(*unused_prompts(sample, settings))
        else:
            sample = sample.with_prompts(settings.system_prompt, settings.prompt_template, settings.images_first)
            sample = self._introduce_tools(sample)
        return sample.warned(*self.readers.warnings(sample), *self.chat.left_out(sample))

    def _why_not_worth_encoding(self, sample: Sample, images: RowMedia) -> str | None:
        if not self._as_prompts and (reason := why_nothing_to_learn(sample)):
            return reason
        refs, room = sample.media, self.settings.max_tokens
        if self._max_images is not None and len(sample.images) > self._max_images:
            return f"has {len(sample.images)} images, and rollout.max_images is {self._max_images}"
        if self._max_videos is not None and len(sample.videos) > self._max_videos:
            return f"has {len(sample.videos)} videos, and rollout.max_videos is {self._max_videos}"
        if (characters := count_characters(sample)) > room * LONGEST_TOKEN:
            return self._too_long(f"{characters:,} characters")
        image_tokens = 0
        for count, ref in enumerate(refs[:-1], start=1):  # after the last, the exact length costs no more
            image_tokens += images.resized(ref).tokens
            if image_tokens > room:
                return self._too_long(f"{image_tokens} tokens in the first {count} of its {len(refs)} images")
        return None

    def _too_long(self, length: str) -> str:
        return f"has {length}, and data.max_tokens, images included, is {self.settings.max_tokens}"

    def _tokens(self, sample: Sample, images: RowMedia) -> Trajectory:
        encode = self.chat.prompt if self._as_prompts else self.chat.conversation
        return encode(sample, [images.resized(ref) for ref in sample.media])


def _to_the_end(tokens: Trajectory) -> Trajectory:
    """As in TRL, what the template puts after a pair's last turn, such as a newline, counts with the answer."""
    is_target = tokens.is_target.copy()
    is_target[np.flatnonzero(is_target)[-1] :] = True
    return replace(tokens, is_target=is_target, columns={})
