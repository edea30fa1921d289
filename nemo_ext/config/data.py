"""The keys that name the data, and say how its rows are read."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt
from pydantic import field_validator as check_key
from pydantic import model_validator as check_section

from nemo_ext.config.section import Section

# A bare {} counts too, but not the one in \boxed{}.
QUESTION_SLOT = re.compile(r"\{question\}|(?<!\w)\{\}")


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name} is not a text encoding that Python knows, as cp1252 and gbk are") from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


class Columns(Section):
    """Where a row keeps its parts, for data whose names are not recognised."""

    prompt: str | None = None
    """The column with the question or the messages, where it is not found by itself. A dot reaches into an object."""
    answer: str | None = None
    """The column with the answer."""
    images: str | None = None
    """The column with the image or images."""
    videos: str | None = None
    """The column with the video or videos."""


class Source(Section):
    """One file, glob, folder or hub dataset, with the settings that apply to it alone."""

    path: str = Field(min_length=1)
    weight: PositiveFloat | None = None
    name: str | None = None
    image_dir: str | None = None
    columns: Columns | None = None
    encoding: Encoding | None = None

    @check_section(mode="before")
    @classmethod
    def _from_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


type Sources = str | list[Source]


def as_sources(sources: Sources | None) -> list[Source]:
    """A list, whether the recipe gave several, a bare path or nothing."""
    return [Source(path=sources)] if isinstance(sources, str) else sources or []


class VideoSettings(Section):
    """Which frames of a video the model sees, and how large."""

    fps: PositiveFloat | None = None
    """Frames taken from each second. By default 2, and for SmolVLM2 1."""
    max_frames: PositiveInt | None = None
    """Longer videos are sampled more thinly. By default as many as `max_tokens` holds at a useful size."""
    max_pixels: PositiveInt | None = None
    """Larger frames are shrunk. By default `data.max_pixels`, or else 768 tokens' worth."""
    max_tokens: PositiveInt | None = None
    """Frames shrink until a row's videos fit in this. By default three quarters of `data.max_tokens`."""
    max_seconds: PositiveFloat = 3600
    """Rows with a longer video, or a longer part of one, are set aside by name."""

    @property
    def is_set(self) -> bool:
        """Whether the recipe says anything of video, which is how a plan without data knows of it."""
        return self.model_dump() != VideoSettings().model_dump()


class Data(Section):
    """What to train and validate on, and how its rows become prompts."""

    train: Sources | None = Field(default=None, min_length=1)
    """A file, glob, folder or `hub/name@split`; or a list of `{path, weight, name, image_dir, columns, encoding}`."""
    validation: Sources | None = Field(default=None, min_length=1)
    """Held-out rows, named likewise. Without them, nothing is validated."""
    trajectories: str | None = None
    """JSONL groups that were collected elsewhere, to train on in place of generating."""
    allow_training_without_logprobs: bool = False
    """In those, also train on plain assistant messages."""
    columns: Columns = Columns()
    ignored_columns: list[str] = []
    """Columns that are neither read nor warned about. A reward still finds them in `row`."""
    choice_answer: Literal["auto", "letter", "index", "index_from_1", "text"] = "auto"
    """How the answer of a multiple-choice row names its option."""
    encoding: Encoding | None = None
    """Of CSV and JSON files that are neither UTF-8 nor UTF-16, such as `cp1252`."""
    on_bad_row: Literal["stop", "skip"] = "stop"
    """What a malformed row does. Skipped rows are named and counted."""
    allow_urls: bool = False
    """Fetch images and videos that rows give as http or https addresses."""
    image_dir: str | None = None
    """Where relative media paths start. By default the file's folder, else its parent, `png/` or `images/`."""
    system_prompt: str | None = None
    """Added to rows that have no system message."""
    prompt_template: str | None = None
    """Wraps the first user message, which takes the place of `{question}`. It may place `{choices}`."""
    template_options: dict[str, Any] = {}
    """Variables for the model's chat template, such as `enable_thinking`."""
    images_first: bool = False
    """Put the first user message's images before all of its text and the template's, as NeMo-RL does."""
    min_pixels: PositiveInt | None = None
    """Smaller images are enlarged. By default the checkpoint's limit."""
    max_pixels: PositiveInt | None = None
    """Larger images are shrunk. By default the checkpoint's limit."""
    video: VideoSettings = VideoSettings()
    max_tokens: PositiveInt = 4096
    """Longest prompt (for SFT, conversation), image tokens included. Longer rows are set aside by name."""
    shuffle: bool = True
    """Draw rows in a new order each epoch."""

    @property
    def video_tokens(self) -> int:
        """The most that a row's videos take."""
        return self.video.max_tokens or max(3 * self.max_tokens // 4, 1)

    @property
    def frame_pixels(self) -> int | None:
        """The most that the recipe allows a frame."""
        return self.video.max_pixels or self.max_pixels

    @check_key("prompt_template")
    @classmethod
    def _has_one_slot(cls, template: str | None) -> str | None:
        if template is not None and len(QUESTION_SLOT.findall(template)) != 1:
            raise ValueError("must hold {question} exactly once")
        return template

    @check_section(mode="after")
    def _pixel_limits_are_ordered(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self
