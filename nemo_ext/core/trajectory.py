"""The plain types that flow from the data, through inference, to the trainer."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from nemo_ext.core.stored import Store, Stored
from nemo_ext.core.token_columns import SAMPLER_LOGPROBS, WEIGHT_VERSIONS

FEATURE = -1


@dataclass(frozen=True, eq=False)
class Image:
    """A picture at its final size: nothing downstream resizes it."""

    key: str  # a hash of the pixels
    content: np.ndarray | Stored[np.ndarray]
    grid: tuple[int, int]  # rows and columns of tokens
    layout: np.ndarray | None = None  # where markers stand among its features: their ids, and FEATURE for the rest

    @property
    def pixels(self) -> np.ndarray:
        """uint8 [height, width, 3]. It may have to come from another node."""
        return self.content if isinstance(self.content, np.ndarray) else self.content.get()

    @property
    def tokens(self) -> int:
        """How many places it takes in a sequence."""
        return self.grid[0] * self.grid[1] if self.layout is None else len(self.layout)

    @property
    def feature_places(self) -> np.ndarray:
        """Which of its tokens the vision tower fills."""
        return np.arange(self.tokens) if self.layout is None else np.flatnonzero(self.layout == FEATURE)

    @property
    def features(self) -> int:
        """How many of its tokens the vision tower fills."""
        return len(self.feature_places)

    def token_ids(self, placeholder: int) -> list[int]:
        """The ids of its places."""
        if self.layout is None:
            return [placeholder] * self.tokens
        return np.where(self.layout == FEATURE, placeholder, self.layout).tolist()

    @property
    def part_count(self) -> int:
        """How many parts the tower takes one by one. Each has the same number of features."""
        return 1

    def parts(self) -> list["Image"]:
        """Those parts."""
        return [self]

    def kept_in(self, store: Store) -> Self:
        """The same image, which can now be passed on without its pixels."""
        return replace(self, content=store(self.content)) if isinstance(self.content, np.ndarray) else self


@dataclass(frozen=True, eq=False, kw_only=True)
class Video(Image):
    """Its pixels are [frames, height, width, 3], and its grid is that of one part. It always has a layout."""

    placeholder: int  # the id that stands for it in a template, and for each of its features
    milliseconds: tuple[int, ...]  # each frame's time
    clip_milliseconds: int  # the length of the clip that they are from
    frames_in_a_part: int = 1
    text: str | None = None  # with the placeholder in it, for a template that knows no video

    def token_ids(self, placeholder: int) -> list[int]:
        return super().token_ids(self.placeholder)

    @property
    def part_count(self) -> int:
        return -(-len(self.milliseconds) // self.frames_in_a_part)

    def parts(self) -> list[Image]:
        """Images of several frames each. A last one that is short repeats its last frame."""
        pixels, size, parts = self.pixels, self.frames_in_a_part, []
        for first in range(0, len(pixels), size):
            frames = pixels[first : first + size]
            if len(frames) < size:
                frames = frames[np.minimum(np.arange(size), len(frames) - 1)]
            parts.append(Image(f"{self.key}/{first}", frames if size > 1 else frames[0], self.grid))
        return parts


@dataclass(frozen=True)
class ImageSpan:
    """An image or a video, and its first place in a sequence."""

    start: int
    image: Image

    @property
    def stop(self) -> int:
        """The place after its last."""
        return self.start + self.image.tokens


@dataclass(frozen=True)
class Completion:
    """Tokens that an engine sampled one after another, with one version of the weights."""

    token_ids: np.ndarray
    logprobs: np.ndarray
    truncated: bool
    weight_version: int
    # [places, layers, top_k], ending with the place before its last token. They start where those known before end.
    routes: np.ndarray | None = None
    shared_routes: np.ndarray | None = None  # the places before `routes`, where it has a sibling's


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Token ids with recorded image places. It only ever grows at its end."""

    token_ids: np.ndarray  # int64 [length]
    is_target: np.ndarray  # bool [length]: tokens that carry loss
    images: tuple[ImageSpan, ...] = ()
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # each is [targets]; see token_columns.py
    routes: np.ndarray | None = None  # [length - 1, layers, top_k]: the experts that the sampler chose
    truncated: bool = False

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def target_count(self) -> int:
        """How many tokens carry loss."""
        return int(np.count_nonzero(self.is_target))

    @property
    def sampler_logprobs(self) -> np.ndarray | None:
        """None if it was not sampled."""
        return self.columns.get(SAMPLER_LOGPROBS)

    @property
    def known_routes(self) -> int:
        """As a prompt: how many of its first places had their routes reported with its own sampled tokens."""
        sampled = np.flatnonzero(self.is_target)
        return int(sampled[-1]) if len(sampled) else 0

    def runs(self) -> list[tuple[int, int]]:
        """The start and stop of each stretch of tokens that are all targets, or all not."""
        changes = np.flatnonzero(np.diff(self.is_target)) + 1
        return list(itertools.pairwise([0, *changes.tolist(), len(self)]))

    def extended(self, completion: Completion) -> Self:
        """With tokens that were sampled, and so carry loss."""
        count = len(completion.token_ids)
        columns = {
            SAMPLER_LOGPROBS: completion.logprobs,
            WEIGHT_VERSIONS: np.full(count, completion.weight_version, np.int32),
        }
        if self.columns:
            columns = {name: np.concatenate([self.columns[name], values]) for name, values in columns.items()}
        routes = [each for each in (self.routes, completion.shared_routes, completion.routes) if each is not None]
        return replace(
            self,
            token_ids=np.concatenate([self.token_ids, completion.token_ids]),
            is_target=np.concatenate([self.is_target, np.ones(count, bool)]),
            columns=columns,
            routes=np.concatenate(routes) if routes else None,
            truncated=completion.truncated,
        )

    def followed_by(self, context: "Trajectory") -> Self:
        """With tokens that were given, not sampled."""
        moved = (ImageSpan(len(self) + span.start, span.image) for span in context.images)
        return replace(
            self,
            token_ids=np.concatenate([self.token_ids, context.token_ids]),
            is_target=np.concatenate([self.is_target, context.is_target]),
            images=(*self.images, *moved),
        )

    def followed_by_ids(self, token_ids: np.ndarray) -> Self:
        """With bare ids as context."""
        return self.followed_by(Trajectory(token_ids, np.zeros(len(token_ids), bool)))


@dataclass
class TrajectoryGroup:
    """The answers to one prompt. Demonstrations are groups of one, without rewards."""

    sample_id: str
    trajectories: list[Trajectory]
    rewards: list[float] = field(default_factory=list)
    # For each trajectory, one number or one for each target. None until they are assigned, unless they were recorded.
    advantages: list[np.ndarray] | None = None
    episodes: list[int] | None = None  # where one may have several trajectories: the episode that each belongs to
    row: dict[str, Any] | None = None  # None for a recorded group
    scores: dict[str, list[float]] = field(default_factory=dict)  # by reward function
    is_foreign: bool = False  # from another loop: episodes count equally, and its log-probs are the old policy's

    def members(self) -> list[list[int]]:
        """For each episode, the places of its trajectories."""
        members: dict[int, list[int]] = {}
        for place, episode in enumerate(self.episodes or range(len(self.trajectories))):
            members.setdefault(episode, []).append(place)
        return list(members.values())
