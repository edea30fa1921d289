"""Tokenises one parsed dataset row with the recipe's prompts and tools, and checks that it can be trained on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Trajectory
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.generated import unused_prompts
from nemo_ext.data.grounding import with_objects
from nemo_ext.data.image_files import MediaFinder
from nemo_ext.data.limits import MAX_CHARACTERS_PER_TOKEN
from nemo_ext.data.media import MediaReaders, RowMedia
from nemo_ext.data.sample import Sample, count_characters, why_nothing_to_learn


@dataclass(frozen=True)
class Example:
    """One tokenised dataset row: the parsed `Sample`, and its token ids with its resized images."""

    index: int  # the row's index in the dataset
    sample: Sample  # with the recipe's prompts and tools added
    tokens: Trajectory
    finder: MediaFinder  # lets tools load the original images, at their size before resizing
    rejected: Trajectory | None = None  # the tokenised rejected conversation, if the row is a preference pair

    @property
    def trajectories(self) -> list[Trajectory]:
        """The row's tokenised conversations: one, or the chosen and the rejected one of a preference pair."""
        return [self.tokens] if self.rejected is None else [self.tokens, self.rejected]


class Unusable(UserError):
    """Raised for a well-formed row that is too large to train on, or has nothing to learn from.

    The message is worded to follow the row's name, as in "has no assistant turn to learn from".
    """

    def __init__(self, reason: str, warnings: tuple[str, ...]) -> None:
        super().__init__(reason)
        self.warnings = warnings


class RowEncoder:
    """Tokenises parsed dataset rows: as prompts for RL, as whole conversations for SFT, or as preference pairs for DPO.

    Before tokenising a row, the encoder adds the recipe's system prompt, prompt template and tools.
    """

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
        """Creates an encoder that tokenises dataset rows: as RL prompts if `as_prompts`, or else as conversations.

        With `as_pairs`, each row is a preference pair. A row with more than `max_images` images or `max_videos` videos
        is unusable. `require` is called on each sample, and raises `UserError` if the sample lacks something that the
        run needs. `introduce_tools` returns the sample with the run's tools described in it.
        """
        self.settings, self.chat, self.readers = settings, chat, MediaReaders(chat, settings)
        self._as_prompts, self.as_pairs = as_prompts, as_pairs
        self._max_images, self._max_videos = max_images, max_videos
        self._require, self._introduce_tools = require, introduce_tools
        chat.resizer(settings)  # invalid pixel limits raise here, so that they are not blamed on a row

    def formatted_sample(self, sample: Sample, finder: MediaFinder) -> Sample:
        """Returns a parsed row as the model will see it, with the recipe's prompts and tools added, but not tokenised.

        An image is decoded only if its size is needed to scale a bounding box.
        """
        return self._formatted(sample, RowMedia(finder, self.readers, len(sample.videos)))

    def whole(self, index: int, sample: Sample, finder: MediaFinder) -> Example:
        """Tokenises a parsed dataset row, even if it is too long or has no assistant turn to train on."""
        images = RowMedia(finder, self.readers, len(sample.videos))
        sample = self._formatted(sample, images)
        return Example(index, sample, self._tokens(sample, images), finder)

    def usable(self, index: int, sample: Sample, finder: MediaFinder) -> Example:
        """Tokenises a parsed dataset row. Raises `Unusable` if it is too large or has nothing to learn from.

        The cheap checks come first, so a row that is far too large is refused before it is tokenised. Both
        conversations of a preference pair are tokenised.
        """
        images = RowMedia(finder, self.readers, len(sample.videos))
        asked, tokens = self._trainable(sample, images)
        if not sample.rejected:
            return Example(index, asked, tokens, finder)
        _, rejected = self._trainable(replace(sample, messages=sample.rejected), images)
        if tokens.columns or rejected.columns:
            asked = asked.warned("DPO compares whole answers, so a turn's weight above 0 counts as 1")
        return Example(index, asked, _with_loss_to_the_end(tokens), finder, _with_loss_to_the_end(rejected))

    def _trainable(self, sample: Sample, images: RowMedia) -> tuple[Sample, Trajectory]:
        """Formats and tokenises one conversation, and returns both. Raises `Unusable` if it is not trainable."""
        sample = self._formatted(sample, images)
        if reason := self._why_not_worth_encoding(sample, images):
            raise Unusable(reason, sample.warnings)
        tokens = self._tokens(sample, images)
        if len(tokens) > self.settings.max_tokens:
            raise Unusable(self._too_long(f"{len(tokens)} tokens"), sample.warnings)
        if not (self._as_prompts or tokens.target_count):
            raise Unusable("has no assistant turn to learn from", sample.warnings)
        if self.chat.trains_empty_reasoning(tokens):
            sample = sample.warned(
                "a turn without reasoning is trained as an empty thought; if the template has it, "
                "data.template_options.enable_thinking=false trains the answer alone"
            )
        return sample, tokens

    def _formatted(self, sample: Sample, images: RowMedia) -> Sample:
        """Formats a parsed row for the model: fills in bounding boxes, and adds the recipe's prompts and tools.

        The final assistant turn is removed for RL, or made from the reference answer for SFT.
        """
        refs, settings = sample.image_refs, self.settings
        sample = with_objects(sample, self.chat.box_format, lambda index: images.sizes(refs[index]))
        if not self.as_pairs:
            sample = sample.as_prompt() if self._as_prompts else sample.as_demonstration()
        self._require(sample)
        if sample.is_generated:
            sample = sample.warned(*unused_prompts(sample, settings))
        else:
            sample = sample.with_prompts(settings.system_prompt, settings.prompt_template, settings.images_first)
            sample = self._introduce_tools(sample)
        return sample.warned(*self.readers.warnings(sample), *self.chat.dropped_text_warnings(sample))

    def _why_not_worth_encoding(self, sample: Sample, images: RowMedia) -> str | None:
        """Returns why a dataset row cannot be trained on, if that is clear without tokenising it, or else None."""
        if not self._as_prompts and (reason := why_nothing_to_learn(sample)):
            return reason
        refs, room = sample.media, self.settings.max_tokens
        if self._max_images is not None and len(sample.images) > self._max_images:
            return f"has {len(sample.images)} images, and rollout.max_images is {self._max_images}"
        if self._max_videos is not None and len(sample.videos) > self._max_videos:
            return f"has {len(sample.videos)} videos, and rollout.max_videos is {self._max_videos}"
        if (characters := count_characters(sample)) > room * MAX_CHARACTERS_PER_TOKEN:
            return self._too_long(f"{characters:,} characters")
        image_tokens = 0
        # The last image is not checked: once it is decoded, finding the exact length costs little more.
        for count, ref in enumerate(refs[:-1], start=1):
            image_tokens += images.resized(ref).tokens
            if image_tokens > room:
                return self._too_long(f"{image_tokens} tokens in the first {count} of its {len(refs)} images")
        return None

    def _too_long(self, length: str) -> str:
        return f"has {length}, and data.max_tokens, images included, is {self.settings.max_tokens}"

    def _tokens(self, sample: Sample, images: RowMedia) -> Trajectory:
        encode = self.chat.prompt if self._as_prompts else self.chat.conversation
        return encode(sample, [images.resized(ref) for ref in sample.media])


def _with_loss_to_the_end(tokens: Trajectory) -> Trajectory:
    """Extends the loss mask of one conversation of a preference pair to its last token, and drops its turn weights.

    As in TRL, whatever the chat template puts after the last turn, such as a newline, counts as part of the answer.
    """
    is_target = tokens.is_target.copy()
    is_target[np.flatnonzero(is_target)[-1] :] = True
    return replace(tokens, is_target=is_target, columns={})
