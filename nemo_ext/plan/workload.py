"""A synthetic batch of prompts and answers, which stands in for the real data when a step's time is estimated."""

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Self

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.core.trajectory import Image, ImageSpan, Trajectory
from nemo_ext.models.pretrained import Pretrained

# The lengths to assume where the recipe's `plan` section gives none. Prompts and answers are fractions of the recipe's
# limits, and an image is at most a fraction of the prompt.
_PROMPT_SHARE, _SFT_PROMPT_SHARE, _ANSWER_SHARE, _IMAGE_SHARE = 0.8, 0.25, 0.4, 0.9
_FRAMES = 32  # the frames assumed in a video, if the recipe sets no maximum


@dataclass(frozen=True)
class Workload:
    """The assumed number and lengths of one step's prompts and answers, from which its time is estimated.

    Lengths are in tokens. All prompts have the same length. Answer lengths are log-normal, and capped at
    `answer_limit`.
    """

    prompts: int
    answers: int  # for each prompt
    mini_batches: int
    prompt_tokens: int
    image_tokens: int  # how many of the prompt's tokens belong to its one image or video
    answer_tokens: int  # the mean length of an answer
    answer_spread: float  # the standard deviation of the logarithm of an answer's length
    answer_limit: int
    image_parts: int = 1  # 1 for an image; for a video, its number of pairs of frames

    @classmethod
    def of(cls, recipe: Recipe, model: Pretrained) -> Self:
        """Returns the prompt and answer counts and lengths that the estimate of a recipe's step time assumes.

        The lengths come from the recipe's `plan` section. One that the section does not give is taken as a fixed
        fraction of the recipe's limit for it.
        """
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
        """Returns the assumed prompt and answer lengths as one line, for `nemo-ext plan` to print."""
        kind = f"a video of {2 * self.image_parts} frames" if self.image_parts > 1 else "a picture"
        return (
            f"prompts of {self.prompt_tokens:,} tokens, {self.image_tokens:,} of them {kind}, and answers of "
            f"{self.answer_tokens:,} on average and at most {self.answer_limit:,} (see the recipe's `plan` keys)"
        )

    def answer_lengths(self, count: int) -> np.ndarray:
        """Returns `count` answer lengths, longest first, at evenly spaced quantiles of a log-normal distribution."""
        return _quantiles(count, self.answer_tokens, self.answer_spread, self.answer_limit)

    def mean_longest_of_a_group(self) -> float:
        """Returns the mean length of a group's longest answer, if the lengths within a group are independent."""
        lengths = self.answer_lengths(self.prompts * self.answers)[::-1]
        chance_at_most = np.linspace(0, 1, len(lengths) + 1) ** self.answers
        return float(lengths @ np.diff(chance_at_most))

    def mini_batch(self) -> tuple[list[Trajectory], list[int]]:
        """Returns a mini-batch of synthetic prompt-and-answer sequences, and the index of each one's prompt."""
        prompts = math.ceil(self.prompts / self.mini_batches)
        lengths = np.random.default_rng(0).permutation(self.answer_lengths(prompts * self.answers))
        trajectories, groups = [], []
        for group, own in enumerate(lengths.reshape(prompts, self.answers)):
            for answer, length in enumerate(own):
                trajectories.append(self._trajectory(group, answer, length))
                groups.append(group)
        return trajectories, groups

    def one_prompt(self) -> Trajectory:
        """Returns a synthetic trajectory of one prompt and a one-token answer, for estimating the cost of prefill."""
        return self._trajectory(0, 0, 1)

    def _trajectory(self, group: int, answer: int, length: int) -> Trajectory:
        """Returns a synthetic token sequence for time estimates: prompt number `group`, and `length` answer tokens."""
        ids = np.repeat([group, self.prompts + answer], [self.prompt_tokens, length])
        size = self.image_tokens // self.image_parts
        pictures = [Image(f"{group} {part}", np.empty(0), grid=(1, size)) for part in range(self.image_parts)]
        images = tuple(ImageSpan(part * size, picture) for part, picture in enumerate(pictures) if size)
        return Trajectory(ids, np.arange(len(ids)) >= self.prompt_tokens, images)


def plain_positions(trajectory: Trajectory) -> np.ndarray:
    """Returns the position ids 0, 1, 2, … for a trajectory, with shape [1, tokens].

    These stand in for the model's real position ids where micro-batches are packed only to count their work.
    """
    return np.arange(len(trajectory))[None]


@lru_cache
def _quantiles(count: int, mean: int, spread: float, limit: int) -> np.ndarray:
    """Returns `count` evenly spaced quantiles of a log-normal distribution, capped at `limit`, longest first.

    The distribution is scaled so that the capped values have the given mean.
    """
    shape = np.exp([spread * NormalDist().inv_cdf(1 - (index + 0.5) / count) for index in range(count)])
    low, high = 0.0, limit / shape.min()
    for _ in range(50):  # bisect for the scale that gives the right mean after capping
        scale = (low + high) / 2
        if np.minimum(scale * shape, limit).mean() < mean:
            low = scale
        else:
            high = scale
    return np.clip((high * shape).round(), 1, limit).astype(int)
