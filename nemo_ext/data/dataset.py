"""A file's samples, encoded on demand and drawn in a seeded order."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nemo_ext.config.schema import Data
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.files import read_records
from nemo_ext.data.images import ImageResizer, decode_image, find_image
from nemo_ext.data.records import Sample, to_sample
from nemo_ext.errors import UserError
from nemo_ext.trajectory import Trajectory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    sample: Sample
    tokens: Trajectory


@contextmanager
def _naming(row: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{row}: {error}") from None


class Dataset:
    """Prompts to answer, or whole conversations. Every row's shape and image paths are checked on opening."""

    def __init__(
        self, path: str, settings: Data, chat: ChatEncoder, *, as_prompts: bool, max_images: int | None = None
    ) -> None:
        self._max_images = max_images
        self.path = Path(path).expanduser()
        self._settings, self._chat, self._as_prompts = settings, chat, as_prompts
        here = self.path.absolute().parent
        self._folders = [Path(settings.image_dir).expanduser()] if settings.image_dir else [here, here.parent]
        processor = chat.tokenizer.image_processor
        self._resize = processor and ImageResizer(processor, settings.min_pixels, settings.max_pixels)
        self.samples = [self._sample(record, number) for number, record in read_records(self.path)]
        if not self.samples:
            raise UserError(f"{self.path} has no rows")
        self.set_aside: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def fingerprint(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def local_paths(self) -> list[Path]:
        """What a container must be able to see: the file, and where the first rows' images are."""
        images = (find_image(image, self._folders) for sample in self.samples[:100] for image in sample.images)
        return [self.path.absolute(), *(image.absolute() for image in images if isinstance(image, Path))]

    def encode(self, sample: Sample) -> Trajectory:
        with _naming(sample.id):
            images = [self._resize(decode_image(find_image(image, self._folders))) for image in sample.images]
            return (self._chat.prompt if self._as_prompts else self._chat.conversation)(sample, images)

    def example(self, index: int) -> Example | None:
        """The encoded row, or None if it cannot be trained on. Rows are never cut."""
        if index in self.set_aside:
            return None
        sample = self.samples[index]
        tokens = self.encode(sample)
        if len(tokens) > self._settings.max_tokens:
            reason = f"has {len(tokens)} tokens, images included, and data.max_tokens is {self._settings.max_tokens}"
        elif self._max_images is not None and len(tokens.images) > self._max_images:
            reason = f"has {len(tokens.images)} images, and rollout.max_images is {self._max_images}"
        elif not self._as_prompts and not tokens.target_count:
            reason = "has no assistant turn to learn from"
        else:
            return Example(sample, tokens)
        self.set_aside[index] = f"{sample.id} {reason}"
        if len(self.set_aside) == len(self):
            raise UserError(f"no row of {self.path} is usable; for one, {self.set_aside[index]}")
        log.warning("Set aside: %s", self.set_aside[index])
        return None

    def first_examples(self, limit: int | None = None) -> list[Example]:
        examples: list[Example] = []
        for index in range(len(self)):
            if len(examples) != limit and (example := self.example(index)):
                examples.append(example)
        return examples

    def _sample(self, record: object, number: int) -> Sample:
        row = f"{self.path}, row {number}"
        with _naming(row):
            sample = to_sample(record, row, default_source=self.path.stem)
            if sample.images and not self._resize:
                raise UserError(f"the row has images, but {self._chat.tokenizer.why_no_images}")
            for image in sample.images:
                find_image(image, self._folders)
        sample = sample.as_prompt() if self._as_prompts else sample.as_demonstration()
        return sample.with_prompts(self._settings.system_prompt, self._settings.prompt_template)


class Stream:
    """Endless batches. The position alone says what comes next."""

    def __init__(self, dataset: Dataset, seed: int, shuffle: bool) -> None:
        self.dataset, self._seed, self._shuffle = dataset, seed, shuffle
        self.position = 0
        self._epoch, self._order = -1, np.arange(len(dataset))

    def take(self, count: int) -> list[Example]:
        batch: list[Example] = []
        while len(batch) < count:
            epoch, offset = divmod(self.position, len(self.dataset))
            if self._shuffle and epoch != self._epoch:
                self._epoch = epoch
                self._order = np.random.default_rng([self._seed, epoch]).permutation(len(self.dataset))
            self.position += 1
            if example := self.dataset.example(int(self._order[offset])):
                batch.append(example)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]
