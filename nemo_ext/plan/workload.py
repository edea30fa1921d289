"""A step's prompts and answers as the plan imagines them."""

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Self

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.core.trajectory import Image, ImageSpan, Trajectory
from nemo_ext.models.pretrained import Pretrained

# Where the recipe's `plan` section says nothing, as shares of its limits.
_PROMPT_SHARE, _SFT_PROMPT_SHARE, _ANSWER_SHARE, _IMAGE_SHARE = 0.8, 0.25, 0.4, 0.9
_FRAMES = 32  # of a video


@dataclass(frozen=True)
class Workload:
    """Lengths are in tokens. Those of the answers are log-normal, and cut off at the limit."""

    prompts: int
    answers: int  # to each
    mini_batches: int
    prompt_tokens: int
    image_tokens: int  # of those, in one picture
    answer_tokens: int  # on average
    answer_spread: float
    answer_limit: int
    image_parts: int = 1  # above 1, the picture is a video of so many pairs of frames

    @classmethod
    def of(cls, recipe: Recipe, model: Pretrained) -> Self:
        """From the recipe's `plan` section, and otherwise from its limits."""
        given, data, algorithm = recipe.plan, recipe.data, recipe.algorithm
        share = _PROMPT_SHARE if algorithm.is_rl else _SFT_PROMPT_SHARE
        prompt = given.prompt_tokens or math.ceil(share * data.max_tokens)
        largest_image = model.family.vision_shape.tokens_of(data.max_pixels)
        parts = 1
        if data.video.is_set and largest_image:
            largest_image = data.video_tokens
            parts = math.ceil((data.video.max_frames or _FRAMES) / 2)
        image = given.image_tokens if given.image_tokens is not None else int(min(largest_image, _IMAGE_SHARE * prompt))
        limit = recipe.rollout.max_new_tokens if algorithm.is_rl else max(data.max_tokens - prompt, 1)
        return cls(
            prompts=algorithm.prompts_per_step,
            answers=algorithm.answers,
            mini_batches=algorithm.mini_batches,
            prompt_tokens=prompt,
            image_tokens=min(image, prompt - 1),
            answer_tokens=min(given.answer_tokens or math.ceil(_ANSWER_SHARE * limit), limit),
            answer_spread=given.answer_spread,
            answer_limit=limit,
            image_parts=parts,
        )

    def describe(self) -> str:
        """For the plan's list of assumptions."""
        kind = f"a video of {2 * self.image_parts} frames" if self.image_parts > 1 else "a picture"
        return (
            f"prompts of {self.prompt_tokens:,} tokens, {self.image_tokens:,} of them {kind}, and answers of "
            f"{self.answer_tokens:,} on average and at most {self.answer_limit:,} (see the recipe's `plan` keys)"
        )

    def answer_lengths(self, count: int) -> np.ndarray:
        """Evenly spaced quantiles, longest first."""
        return _quantiles(count, self.answer_tokens, self.answer_spread, self.answer_limit)

    def mini_batch(self) -> tuple[list[Trajectory], list[int]]:
        """One update's trajectories, and the group of each."""
        prompts = math.ceil(self.prompts / self.mini_batches)
        lengths = np.random.default_rng(0).permutation(self.answer_lengths(prompts * self.answers))
        trajectories, groups = [], []
        for group, own in enumerate(lengths.reshape(prompts, self.answers)):
            for answer, length in enumerate(own):
                trajectories.append(self._trajectory(group, answer, length))
                groups.append(group)
        return trajectories, groups

    def one_prompt(self) -> Trajectory:
        """With an answer of a single token."""
        return self._trajectory(0, 0, 1)

    def _trajectory(self, group: int, answer: int, length: int) -> Trajectory:
        ids = np.repeat([group, self.prompts + answer], [self.prompt_tokens, length])
        size = self.image_tokens // self.image_parts
        pictures = [Image(f"{group} {part}", np.empty(0), grid=(1, size)) for part in range(self.image_parts)]
        images = tuple(ImageSpan(part * size, picture) for part, picture in enumerate(pictures) if size)
        return Trajectory(ids, np.arange(len(ids)) >= self.prompt_tokens, images)


def plain_positions(trajectory: Trajectory) -> np.ndarray:
    """For a planner whose packs are only counted."""
    return np.arange(len(trajectory))[None]


@lru_cache
def _quantiles(count: int, mean: int, spread: float, limit: int) -> np.ndarray:
    shape = np.exp([spread * NormalDist().inv_cdf(1 - (index + 0.5) / count) for index in range(count)])
    low, high = 0.0, limit / shape.min()
    for _ in range(50):  # the scale at which the mean is right after the cut
        scale = (low + high) / 2
        if np.minimum(scale * shape, limit).mean() < mean:
            low = scale
        else:
            high = scale
    return np.clip((high * shape).round(), 1, limit).astype(int)
