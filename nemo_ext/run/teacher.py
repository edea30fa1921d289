"""Checks that a distillation teacher fits the policy: the same vocabulary, and the same image and video tokens."""

from collections.abc import Callable

import numpy as np
import PIL.Image

from nemo_ext.config.data import Data
from nemo_ext.config.layout import Layout, plan_layout
from nemo_ext.config.schema import Recipe
from nemo_ext.core.errors import UserError
from nemo_ext.data.sample import Sample
from nemo_ext.data.videos import Frames
from nemo_ext.models.pretrained import Pretrained


def teacher_layout(recipe: Recipe, teacher: Pretrained) -> Layout:
    """Returns the teacher's parallel layout, which uses the same GPUs as the trainer.

    Raises UserError, naming the keys in `teacher.parallel`, if the layout cannot work.
    """
    try:
        return plan_layout(recipe.for_the_teacher(), teacher.shape, with_engines=False, section="teacher.parallel")
    except UserError as error:
        raise UserError(f"for the teacher, {error}") from None


def require_same_tokens(recipe: Recipe, policy: Pretrained, teacher: Pretrained) -> None:
    """Raises UserError unless the teacher and the policy have the same vocabulary and turn an image into the same
    tokens.

    Also raises if `teacher.top_k` exceeds the number of tokens that can be sampled.
    """
    ours, theirs = policy.chat.tokenizer.vocabulary(), teacher.chat.tokenizer.vocabulary()
    if differing := [token for token in ours | theirs if ours.get(token) != theirs.get(token)]:
        token = min(differing, key=lambda token: (ours.get(token, len(ours)), token))
        raise UserError(
            f"the teacher {recipe.teacher.path} has another vocabulary than the policy: they differ in "
            f"{len(differing):,} tokens, such as {token!r}, whose ids are {ours.get(token)} and {theirs.get(token)}"
        )
    allowed = len(set(ours.values()) - {*policy.banned_ids, *teacher.banned_ids})
    if recipe.teacher.top_k > allowed:
        raise UserError(f"teacher.top_k={recipe.teacher.top_k} is above the {allowed:,} tokens that can be sampled")
    grids = [_image_grid(model, recipe.data) for model in (policy, teacher)]
    if all(grids) and grids[0] != grids[1]:
        raise UserError(
            f"the teacher {recipe.teacher.path} has another image grid than the policy: {grids[1]}, against {grids[0]}"
        )


def _image_grid(model: Pretrained, data: Data) -> str | None:
    """Describes the placeholder tokens that a model gives a small test image. Returns None if it takes no images."""
    if (resizer := model.chat.resizer(data)) is None:
        return None
    image = resizer.from_resized(PIL.Image.new("RGB", (2 * resizer.multiple, resizer.multiple)))
    placeholder = model.vision_family.image_token_id
    return f"{image.tokens} tokens of id {placeholder} for {2 * resizer.multiple} x {resizer.multiple} pixels"


def media_check(recipe: Recipe, policy: Pretrained, teacher: Pretrained) -> Callable[[Sample], None]:
    """Returns a function that raises UserError for a sample whose images or videos the teacher cannot take.

    A video is accepted only if the teacher lays out its tokens exactly as the policy does.
    """
    takes_images = teacher.chat.resizer(recipe.data) is not None
    takes_videos = takes_images and _video_ids(teacher, recipe.data) == _video_ids(policy, recipe.data)

    def require(sample: Sample) -> None:
        if sample.images and not takes_images:
            raise UserError(f"the row has images, and the teacher takes none: {teacher.chat.why_no_images}")
        if sample.videos and not takes_videos:
            raise UserError("the row has a video, and the teacher's family does not lay one out as the policy's does")

    return require


def _video_ids(model: Pretrained, data: Data) -> list[int] | None:
    """Returns the token ids that a model gives a small test video, or None if it takes no videos."""
    if (reader := model.chat.video_reader(data)) is None:
        return None
    side = model.chat.require_resizer(data).multiple
    video = reader.from_resized(Frames(np.zeros((3, side, side, 3), np.uint8), (0, 500, 1000), 1500))
    return video.token_ids(video.placeholder)
