"""The plain types that flow from the data, through the engine, to the trainer."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

FEATURE = -1


@dataclass(frozen=True, eq=False)
class Image:
    """A picture at its final size: nothing downstream resizes it."""

    key: str  # a hash of the pixels
    pixels: np.ndarray  # uint8 [height, width, 3]
    grid: tuple[int, int]  # rows and columns of tokens
    layout: np.ndarray | None = None  # where markers stand among its features: their ids, and FEATURE for the rest

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1] if self.layout is None else len(self.layout)

    @property
    def feature_places(self) -> np.ndarray:
        """Which of its tokens the vision tower fills."""
        return np.arange(self.tokens) if self.layout is None else np.flatnonzero(self.layout == FEATURE)

    @property
    def features(self) -> int:
        return len(self.feature_places)

    def token_ids(self, placeholder: int) -> list[int]:
        if self.layout is None:
            return [placeholder] * self.tokens
        return np.where(self.layout == FEATURE, placeholder, self.layout).tolist()


@dataclass(frozen=True)
class ImageSpan:
    start: int
    image: Image

    @property
    def stop(self) -> int:
        return self.start + self.image.tokens


@dataclass(frozen=True)
class Completion:
    """What an engine sampled after a prompt."""

    token_ids: np.ndarray
    logprobs: np.ndarray
    truncated: bool
    weights_version: int
    routes: np.ndarray | None = None  # [prompt + generated - 1, layers, top_k]


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Token ids with recorded image places. It only ever grows at its end."""

    token_ids: np.ndarray  # int64 [length]
    is_target: np.ndarray  # bool [length]: tokens that carry loss
    images: tuple[ImageSpan, ...] = ()
    sampler_logprobs: np.ndarray | None = None  # float32 [targets]
    routes: np.ndarray | None = None  # [length - 1, layers, top_k]: the experts that the sampler chose
    truncated: bool = False
    weights_version: int | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.is_target))

    def runs(self) -> list[tuple[int, int]]:
        """The start and stop of each stretch of tokens that are all targets, or all not."""
        return list(itertools.pairwise([0, *(np.flatnonzero(np.diff(self.is_target)) + 1).tolist(), len(self)]))

    def extended(self, completion: Completion) -> Self:
        earlier = [] if self.sampler_logprobs is None else [self.sampler_logprobs]
        routes = completion.routes
        if routes is not None and self.routes is not None:  # earlier turns keep the experts that they were sampled with
            routes = np.concatenate([self.routes, routes[len(self.routes) :]])
        return replace(
            self,
            token_ids=np.concatenate([self.token_ids, completion.token_ids]),
            is_target=np.concatenate([self.is_target, np.ones(len(completion.token_ids), bool)]),
            sampler_logprobs=np.concatenate([*earlier, completion.logprobs]),
            routes=routes,
            truncated=completion.truncated,
            weights_version=completion.weights_version,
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


@dataclass
class TrajectoryGroup:
    """The answers to one prompt. Demonstrations are groups of one, without rewards."""

    sample_id: str
    trajectories: list[Trajectory]
    rewards: list[float] = field(default_factory=list)
    advantages: list[float] | None = None  # where they are not worked out from the group's rewards
    # For groups from another agent loop: the episode that each trajectory is a history of. Episodes count
    # equally, and the recorded log-probs are the old policy's.
    episodes: list[int] | None = None
