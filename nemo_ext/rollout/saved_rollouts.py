"""Our own groups as JSONL, exactly as they were trained on. docs/migrating.md describes the format."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from pydantic import BaseModel, FiniteFloat, NonNegativeInt

from nemo_ext.algorithms.algorithm import Algorithm
from nemo_ext.atomic import write_atomically
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.data.images import ImageResizer
from nemo_ext.errors import UserError
from nemo_ext.token_columns import SAMPLER_LOGPROBS, WEIGHT_VERSIONS
from nemo_ext.trajectory import Image, ImageSpan, Trajectory, TrajectoryGroup

FORMAT_VERSION = 1


class SavedTrajectory(BaseModel):
    """The one stored form of a trajectory."""

    reward: FiniteFloat
    advantage: FiniteFloat
    token_ids: list[NonNegativeInt]
    targets: list[NonNegativeInt]  # places in token_ids
    logprobs: list[float]
    images: list[tuple[NonNegativeInt, str]]  # the first place, and the file
    routes: str | None = None  # base64 of a .npy
    truncated: bool = False
    weights_version: int | None = None  # of the last target
    weight_versions: list[int] | None = None  # of each


def save_rollouts(path: Path, groups: Sequence[TrajectoryGroup], algorithm: Algorithm) -> None:
    """One line for each group. Images go in a folder beside the file."""
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for group in groups:
        rows = zip(group.trajectories, group.rewards, algorithm.advantages(group), strict=True)
        trajectories = [_saved(*row, path.parent).model_dump() for row in rows]
        lines.append(
            json.dumps({"format_version": FORMAT_VERSION, "sample": group.sample_id, "trajectories": trajectories})
        )
    write_atomically(path, "\n".join(lines) + "\n")


def _saved(trajectory: Trajectory, reward: float, advantage: float, folder: Path) -> SavedTrajectory:
    assert trajectory.sampler_logprobs is not None
    routes = io.BytesIO()
    if trajectory.routes is not None:
        np.save(routes, trajectory.routes)
    return SavedTrajectory(
        reward=reward,
        advantage=advantage,
        token_ids=trajectory.token_ids.tolist(),
        targets=np.flatnonzero(trajectory.is_target).tolist(),
        logprobs=trajectory.sampler_logprobs.tolist(),
        images=[(span.start, _stored(span.image, folder)) for span in trajectory.images],
        routes=base64.b64encode(routes.getvalue()).decode() or None,
        truncated=trajectory.truncated,
        weights_version=int(trajectory.columns[WEIGHT_VERSIONS][-1]),
        weight_versions=trajectory.columns[WEIGHT_VERSIONS].tolist(),
    )


def _stored(image: Image, folder: Path) -> str:
    path = folder / "images" / f"{image.key.replace(':', '-')}.png"
    if not path.exists():
        PIL.Image.fromarray(image.pixels).save(path.with_suffix(".partial"), "PNG", compress_level=1)
        path.with_suffix(".partial").replace(path)
    return str(path.relative_to(folder))


def restore_group(record: dict[str, Any], name: str, finder: ImageFinder, resizer: ImageResizer) -> TrajectoryGroup:
    """From one line of such a file."""
    if record["format_version"] != FORMAT_VERSION:
        raise UserError(f"it has format version {record['format_version']}, and this release reads {FORMAT_VERSION}")
    saved = [SavedTrajectory.model_validate(each) for each in record.get("trajectories") or []]
    images = {file: resizer.as_it_is(finder.open(file)) for file in {file for each in saved for _, file in each.images}}
    trajectories = [_restored(each, images) for each in saved]
    return TrajectoryGroup(name, trajectories, [each.reward for each in saved], [each.advantage for each in saved])


def _restored(saved: SavedTrajectory, images: dict[str, Image]) -> Trajectory:
    is_target = np.isin(np.arange(len(saved.token_ids)), saved.targets)
    if not saved.logprobs or is_target[1:].sum() != len(saved.logprobs) or is_target[0]:
        raise UserError("a trajectory's targets, log-probs and token ids do not match")
    last_version = -1 if saved.weights_version is None else saved.weights_version
    versions = saved.weight_versions or [last_version] * len(saved.logprobs)
    if len(versions) != len(saved.logprobs):
        raise UserError("a trajectory's weight_versions and log-probs do not match")
    return Trajectory(
        np.array(saved.token_ids),
        is_target,
        tuple(ImageSpan(start, images[file]) for start, file in saved.images),
        {SAMPLER_LOGPROBS: np.array(saved.logprobs, np.float32), WEIGHT_VERSIONS: np.array(versions, np.int32)},
        np.load(io.BytesIO(base64.b64decode(saved.routes))) if saved.routes else None,
        saved.truncated,
    )
