"""Rows encoded on demand, as prompts to answer or as whole conversations."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nemo_ext.config.data import Data, Sources, as_sources
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.grounding import with_objects
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.data.limits import LONGEST_TOKEN
from nemo_ext.data.media import MediaReaders, RowMedia
from nemo_ext.data.row_warnings import RowWarnings
from nemo_ext.data.rows import BadRow, Rows, SetAside
from nemo_ext.data.sample import Sample, count_characters, why_nothing_to_learn
from nemo_ext.errors import UserError
from nemo_ext.trajectory import Trajectory

log = logging.getLogger(__name__)

_CHECKED_ON_OPENING = 500
_MOST_IN_A_ROW = 2000  # unusable rows; past this the settings are wrong, not the rows
_MOST_WARNINGS = 50
_MOST_THREADS = 8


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


class Dataset:
    """Rows as a recipe sees them. It sets aside, skips and counts those that cannot be trained on."""

    def __init__(
        self,
        sources: Sources,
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
        self.rows = Rows(as_sources(sources), settings)
        self._settings, self.chat, self._as_prompts = settings, chat, as_prompts
        self._max_images, self._require, self._introduce_tools = max_images, require, introduce_tools
        self._as_pairs = as_pairs
        self._max_videos, self.readers = max_videos, MediaReaders(chat, settings)
        chat.resizer(settings)  # refuses the recipe's limits here, and not as a row's fault
        self.has_videos = False  # among the rows that were checked on opening
        self.set_aside: set[int] = set()  # too long, or with nothing to learn from
        self.skipped: set[int] = set()  # malformed
        self.warnings = RowWarnings()
        self._counted = np.zeros(len(self.rows), bool)  # the rows whose warnings are among those
        self._unusable_in_a_row = 0
        self._ahead: dict[int, Future[Example]] = {}
        self._threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) // 2 or 1, _MOST_THREADS))

    def __len__(self) -> int:
        return len(self.rows)

    def check_first_rows(self) -> list[Path]:
        """Finds most mistakes, and logs most warnings, before any worker starts. Returns the media files it saw."""
        found: list[Path | bytes | str] = []
        checked = min(len(self), _CHECKED_ON_OPENING)
        for index in range(checked):
            with self._tolerating(index), self.rows.reading(index, self._as_pairs) as (sample, finder):
                sample = self._as_asked(sample, RowMedia(finder, self.readers, len(sample.videos)))
                found += map(finder.find, sample.images)
                found += (finder.find(file, "video") for video in sample.videos for file in video.files)
                self.has_videos |= bool(sample.videos)
                self._count(index, sample.id, sample.warnings)
        self.warnings.log_new(f"{checked} rows" if checked == len(self) else f"the first {checked} rows")
        self.first_examples(1)
        return [image for image in found if isinstance(image, Path)]

    def encode(self, index: int) -> Example:
        """The row however long it is, and whatever it has to learn from. Raises BadRow if it is malformed."""
        with self.rows.reading(index, self._as_pairs) as (sample, finder):
            images = RowMedia(finder, self.readers, len(sample.videos))
            sample = self._as_asked(sample, images)
            return Example(index, sample, self._tokens(sample, images), finder)

    def usable(self, index: int) -> Example:
        """The row if it can be trained on. Raises BadRow or SetAside if not, the latter before any great work."""
        with self.rows.reading(index, self._as_pairs) as (sample, finder):
            images = RowMedia(finder, self.readers, len(sample.videos))
            asked, tokens = self._trainable(index, sample, images)
            if not sample.rejected:
                return Example(index, asked, tokens, finder)
            _, rejected = self._trainable(index, replace(sample, messages=sample.rejected), images)
            return Example(index, asked, _to_the_end(tokens), finder, _to_the_end(rejected))

    def _trainable(self, index: int, sample: Sample, images: RowMedia) -> tuple[Sample, Trajectory]:
        sample = self._as_asked(sample, images)
        if reason := self._why_not_worth_encoding(sample, images):
            raise SetAside(*self.rows.place(index), reason, sample.warnings)
        tokens = self._tokens(sample, images)
        if len(tokens) > self._settings.max_tokens:
            raise SetAside(*self.rows.place(index), self._too_long(f"{len(tokens)} tokens"), sample.warnings)
        if not (self._as_prompts or tokens.target_count):
            raise SetAside(*self.rows.place(index), "has no assistant turn to learn from", sample.warnings)
        if self.chat.trains_an_empty_thought(tokens):
            sample = sample.warned(
                "a turn without reasoning is trained as an empty thought; if the template has it, "
                "data.template_options.enable_thinking=false trains the answer alone"
            )
        return sample, tokens

    def prepare(self, indices: Iterable[int]) -> None:
        """Starts to decode and resize rows that will be asked for next. A bad one is reported only then."""
        wanted = dict.fromkeys(index for index in indices if index not in self.set_aside and index not in self.skipped)
        self._ahead = {index: self._ahead.get(index) or self._threads.submit(self.usable, index) for index in wanted}

    def example(self, index: int) -> Example | None:
        """The encoded row, or None if it cannot be trained on. Rows are never cut."""
        if index in self.set_aside or index in self.skipped:
            return None
        with self._tolerating(index):
            example = self._ahead.pop(index).result() if index in self._ahead else self.usable(index)
            self._unusable_in_a_row = 0
            self._count(index, example.sample.id, example.sample.warnings)
            self.warnings.log_new("the rows read so far")
            return example
        return None

    def first_examples(self, limit: int | None = None) -> list[Example]:
        """With a limit, each source gets its share."""
        by_source: dict[str, list[range]] = {}
        for part, start in zip(self.rows.parts, self.rows.starts, strict=False):
            by_source.setdefault(part.source.path, []).append(range(start, start + len(part.table)))
        examples: list[Example] = []
        for number, ranges in enumerate(by_source.values()):
            wanted = len(self) if limit is None else -(-limit * (number + 1) // len(by_source))
            for index in (index for each in ranges for index in each):
                if len(examples) >= wanted:
                    break
                if example := self.example(index):
                    examples.append(example)
        return examples

    def _as_asked(self, sample: Sample, images: RowMedia) -> Sample:
        """With all that the recipe and the model add to a row."""
        refs = sample.image_refs
        sample = with_objects(sample, self.chat.box_form, lambda index: images.sizes(refs[index]))
        if not self._as_pairs:
            sample = sample.as_prompt() if self._as_prompts else sample.as_demonstration()
        self._require(sample)
        settings = self._settings
        sample = sample.with_prompts(settings.system_prompt, settings.prompt_template, settings.images_first)
        sample = self._introduce_tools(sample)
        return sample.warned(*self.readers.warnings(sample), *self.chat.left_out(sample))

    def _why_not_worth_encoding(self, sample: Sample, images: RowMedia) -> str | None:
        if not self._as_prompts and (reason := why_nothing_to_learn(sample)):
            return reason
        refs, room = sample.media, self._settings.max_tokens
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
        return f"has {length}, and data.max_tokens, images included, is {self._settings.max_tokens}"

    def _tokens(self, sample: Sample, images: RowMedia) -> Trajectory:
        encode = self.chat.prompt if self._as_prompts else self.chat.conversation
        return encode(sample, [images.resized(ref) for ref in sample.media])

    def _count(self, index: int, name: str, warnings: tuple[str, ...]) -> None:
        if not self._counted[index]:
            self._counted[index] = True
            self.warnings.add(name, warnings)

    @contextmanager
    def _tolerating(self, index: int) -> Iterator[None]:
        try:
            yield
        except SetAside as row:
            self.set_aside.add(index)
            self._report("Set aside", f"{row.file}, row {row.row} {row.reason}")
        except BadRow as error:
            if self._settings.on_bad_row == "stop":
                advice = "data.on_bad_row=skip would go on without it"
                raise BadRow(error.file, error.row, f"{error.reason} ({advice})") from None
            self.skipped.add(index)
            self._report("Skipped", str(error))

    def _report(self, fate: str, reason: str) -> None:
        count = len(self.set_aside) + len(self.skipped)
        self._unusable_in_a_row += 1
        if count == len(self):
            raise UserError(f"no row of {self.rows.name} is usable; for one, {reason}")
        if self._unusable_in_a_row > _MOST_IN_A_ROW:
            raise UserError(f"{_MOST_IN_A_ROW} rows in a row of {self.rows.name} are unusable; for one, {reason}")
        if count < _MOST_WARNINGS:
            log.warning("%s: %s", fate, reason)
        elif count == _MOST_WARNINGS:
            log.warning("%s: %s. Further ones are only counted", fate, reason)


def _to_the_end(tokens: Trajectory) -> Trajectory:
    """As in TRL, what the template puts after a pair's last turn, such as a newline, counts with the answer."""
    is_target = tokens.is_target.copy()
    is_target[np.flatnonzero(is_target)[-1] :] = True
    return replace(tokens, is_target=is_target)
