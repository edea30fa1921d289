"""Rows encoded on demand, as prompts to answer or as whole conversations."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nemo_ext.config.data import Data, Sources, as_sources
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.data.rows import BadRow, Rows
from nemo_ext.data.sample import Sample
from nemo_ext.errors import UserError
from nemo_ext.trajectory import Image, Trajectory

log = logging.getLogger(__name__)

_CHECKED_ON_OPENING = 500
_MOST_IN_A_ROW = 2000  # unusable rows; past this the settings are wrong, not the rows
_MOST_WARNINGS = 50
_MOST_THREADS = 8


@dataclass(frozen=True)
class Example:
    index: int
    sample: Sample
    tokens: Trajectory
    finder: ImageFinder  # tools work on the pictures as they were before resizing


class Dataset:
    def __init__(
        self,
        sources: Sources,
        settings: Data,
        chat: ChatEncoder,
        *,
        as_prompts: bool,
        max_images: int | None = None,
        answer_needed_by: str | None = None,
        introduce_tools: Callable[[Sample], Sample] = lambda sample: sample,
    ) -> None:
        self.rows = Rows(as_sources(sources), settings)
        self._settings, self._chat, self._as_prompts = settings, chat, as_prompts
        self._max_images, self._answer_needed_by = max_images, answer_needed_by
        self._introduce_tools = introduce_tools
        self._resizer = chat.resizer(settings)
        self.set_aside: set[int] = set()  # too long, or with nothing to learn from
        self.skipped: set[int] = set()  # malformed
        self._unusable_in_a_row = 0
        self._ahead: dict[int, Future[Example]] = {}
        self._threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) // 2 or 1, _MOST_THREADS))

    def __len__(self) -> int:
        return len(self.rows)

    def check_first_rows(self) -> list[Path]:
        """Finds most mistakes before any worker starts. Returns the image files that it saw."""
        found: list[Path | bytes | str] = []
        for index in range(min(len(self), _CHECKED_ON_OPENING)):
            with self._tolerating(index), self._reading(index) as (sample, finder):
                found += map(finder.find, sample.images)
        self.first_examples(1)
        return [image for image in found if isinstance(image, Path)]

    def encode(self, index: int) -> Example:
        """The row however long it is. Raises BadRow if it is malformed."""
        with self._reading(index) as (sample, finder):
            images = [self.resized(finder, location) for location in sample.images]
            encode = self._chat.prompt if self._as_prompts else self._chat.conversation
            return Example(index, sample, encode(sample, images), finder)

    def prepare(self, indices: Iterable[int]) -> None:
        """Starts to decode and resize rows that will be asked for next. A bad one is reported only then."""
        wanted = dict.fromkeys(index for index in indices if index not in self.set_aside and index not in self.skipped)
        self._ahead = {index: self._ahead.get(index) or self._threads.submit(self.encode, index) for index in wanted}

    def resized(self, finder: ImageFinder, location: str | bytes) -> Image:
        if not self._resizer:
            raise UserError(f"the row has images, but {self._chat.tokenizer.why_no_images}")
        return self._resizer(finder.open(location))

    def why_unusable(self, tokens: Trajectory) -> str | None:
        if len(tokens) > self._settings.max_tokens:
            return f"has {len(tokens)} tokens, images included, and data.max_tokens is {self._settings.max_tokens}"
        if self._max_images is not None and len(tokens.images) > self._max_images:
            return f"has {len(tokens.images)} images, and rollout.max_images is {self._max_images}"
        return None if self._as_prompts or tokens.target_count else "has no assistant turn to learn from"

    def example(self, index: int) -> Example | None:
        """The encoded row, or None if it cannot be trained on. Rows are never cut."""
        if index not in self.set_aside and index not in self.skipped:
            with self._tolerating(index):
                example = self._ahead.pop(index).result() if index in self._ahead else self.encode(index)
                if not (reason := self.why_unusable(example.tokens)):
                    self._unusable_in_a_row = 0
                    return example
                self.set_aside.add(index)
                self._report("Set aside", f"{example.sample.id} {reason}")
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

    @contextmanager
    def _reading(self, index: int) -> Iterator[tuple[Sample, ImageFinder]]:
        with self.rows.reading(index) as (sample, finder):
            sample = sample.as_prompt() if self._as_prompts else sample.as_demonstration()
            if self._answer_needed_by and sample.answer is None:
                raise UserError(f"the reward {self._answer_needed_by} needs an answer; see data.columns.answer")
            sample = sample.with_prompts(self._settings.system_prompt, self._settings.prompt_template)
            yield self._introduce_tools(sample), finder

    @contextmanager
    def _tolerating(self, index: int) -> Iterator[None]:
        try:
            yield
        except BadRow as error:
            if self._settings.on_bad_row == "stop":
                raise UserError(f"{error} (data.on_bad_row=skip would go on without it)") from None
            self.skipped.add(index)
            self._report("Skipped", str(error))

    def _report(self, fate: str, reason: str) -> None:
        count = len(self.set_aside) + len(self.skipped)
        self._unusable_in_a_row += 1
        if count == len(self):
            raise UserError(f"no row of {self.rows.name} is usable; for one, {reason}")
        if self._unusable_in_a_row > _MOST_IN_A_ROW:
            raise UserError(f"{_MOST_IN_A_ROW} rows in a row of {self.rows.name} are unusable; for one, {reason}")
        if count <= _MOST_WARNINGS:
            log.warning("%s: %s%s", fate, reason, ". Further ones are only counted" * (count == _MOST_WARNINGS))
