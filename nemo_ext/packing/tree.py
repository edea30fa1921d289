"""Lays trajectories out as one flat row in which a shared prefix stands once.

Sorted by their tokens, trajectories walk their prefix tree depth first. Each adds one segment: the tokens that its
predecessor does not have. The segment's keys are the trajectory's whole path through the row, so attention over the
tree is one variable-length call with a bottom-right causal mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_ext.core.trajectory import Image, Trajectory

type PositionFunction = Callable[[Trajectory], np.ndarray]


@dataclass(frozen=True)
class Branch:
    """One trajectory's path through the prefix tree."""

    member: int  # the trajectory's index in the caller's list
    trajectory: Trajectory
    length: int  # tokens that the decoder must see
    shared: int  # of those, how many the previous branch already has


@dataclass(frozen=True)
class Pack:
    """One micro-batch. Everything that describes its tokens is here, and nowhere else."""

    token_ids: np.ndarray  # [tokens]
    padding: int  # how many of those, at the end, belong to no trajectory
    positions: np.ndarray  # [axes, tokens]
    query_lengths: np.ndarray  # [segments]; they tile the row
    key_lengths: np.ndarray  # [segments]
    key_rows: np.ndarray  # [sum of key_lengths]
    images: tuple[Image, ...]  # what the vision tower encodes
    image_rows: np.ndarray  # [image tokens]: places in the row
    feature_rows: np.ndarray  # [image tokens]: places in the tower's output
    members: np.ndarray  # [trajectories]
    member_lengths: np.ndarray  # [trajectories]: tokens of each that the decoder sees
    member_segments: np.ndarray  # [trajectories]: a segment whose keys start with them
    target_counts: np.ndarray  # [trajectories]
    target_rows: np.ndarray  # [targets]: the place that predicts each target
    target_ids: np.ndarray  # [targets]
    routes: np.ndarray | None  # [tokens, layers, top_k]

    def path(self, index: int) -> np.ndarray:
        """The places of the index-th member's tokens in the row."""
        start = self.key_lengths[: self.member_segments[index]].sum()
        return self.key_rows[start : start + self.member_lengths[index]]


def through_last_target(trajectory: Trajectory) -> int:
    """Nothing is predicted from the last target or from what follows it."""
    return int(np.flatnonzero(trajectory.is_target)[-1])


def sort_into_branches(
    members: dict[int, Trajectory], share: bool, length_of: Callable[[Trajectory], int] = through_last_target
) -> list[Branch]:
    """With `share`, orders them so that common prefixes are neighbours. Images compare by content."""
    lengths = {member: length_of(trajectory) for member, trajectory in members.items()}
    if not share:
        return [Branch(member, trajectory, lengths[member], 0) for member, trajectory in members.items()]
    image_codes: dict[str, int] = {}
    identities = {}
    for member, trajectory in members.items():
        ids = trajectory.token_ids[: lengths[member]].astype(np.int32)
        for span in trajectory.images:  # all images share one token id, so their content stands in for it
            ids[span.start : span.stop] = image_codes.setdefault(span.image.key, -1 - len(image_codes))
        identities[member] = ids.tobytes()
    branches = []
    previous = np.empty(0, np.int32)
    for member in sorted(members, key=identities.__getitem__):
        ids = np.frombuffer(identities[member], np.int32)
        overlap = min(len(ids), len(previous))
        differences = np.flatnonzero(ids[:overlap] != previous[:overlap])
        shared = int(differences[0]) if len(differences) else overlap
        branches.append(Branch(member, members[member], lengths[member], shared))
        previous = ids
    return branches


def build_pack(branches: Sequence[Branch], positions_of: PositionFunction, share: bool, multiple: int = 1) -> Pack:
    """Pad to a multiple of `multiple` tokens. With no branches the pack is all padding, for a rank with no work."""
    ids, positions, paths, routes, target_rows, target_ids = [], [], [], [], [], []
    member_segments = []
    images = _ImagePlaces(share)
    path, size = np.empty(0, np.int64), 0
    for branch in branches:
        trajectory, new = branch.trajectory, slice(branch.shared, branch.length)
        path = np.concatenate([path[: branch.shared], np.arange(size, size + branch.length - branch.shared)])
        if branch.length > branch.shared:
            ids.append(trajectory.token_ids[new])
            positions.append(positions_of(trajectory)[:, new])
            paths.append(path)
            if trajectory.routes is not None:
                routes.append(trajectory.routes[new])
            size += len(ids[-1])
        member_segments.append(len(paths) - 1)
        for span in trajectory.images:
            if branch.shared <= span.start < branch.length:
                images.add(span.image, path[span.start + span.image.feature_places])
        targets = np.flatnonzero(trajectory.is_target)
        target_rows.append(path[targets - 1])
        target_ids.append(trajectory.token_ids[targets])

    if padding := (-size % multiple if size else multiple):
        filler = Trajectory(np.zeros(padding, np.int64), np.zeros(padding, bool))
        ids.append(filler.token_ids)
        positions.append(positions_of(filler))
        paths.append(np.arange(size, size + padding))
        if routes:
            _, layers, top_k = routes[0].shape
            routes.append(np.broadcast_to(np.arange(top_k, dtype=routes[0].dtype), (padding, layers, top_k)))
    return Pack(
        token_ids=_join(ids),
        padding=padding,
        positions=np.concatenate(positions, axis=1),
        query_lengths=_lengths(ids),
        key_lengths=_lengths(paths),
        key_rows=_join(paths),
        images=tuple(images.images),
        image_rows=_join(images.rows),
        feature_rows=_join(images.features),
        members=np.array([branch.member for branch in branches], np.int64),
        member_lengths=np.array([branch.length for branch in branches], np.int64),
        member_segments=np.array(member_segments, np.int64),
        target_counts=_lengths(target_ids),
        target_rows=_join(target_rows),
        target_ids=_join(target_ids),
        routes=np.concatenate(routes) if routes else None,
    )


class _ImagePlaces:
    """With sharing, an image is encoded once even where it follows different text."""

    def __init__(self, share: bool) -> None:
        self.images: list[Image] = []
        self.rows: list[np.ndarray] = []
        self.features: list[np.ndarray] = []
        self._share, self._feature_count = share, 0
        self._first_feature: dict[str, int] = {}

    def add(self, image: Image, rows: np.ndarray) -> None:
        if not self._share or image.key not in self._first_feature:
            self._first_feature[image.key] = self._feature_count
            self._feature_count += image.features
            self.images.append(image)
        self.rows.append(rows)
        self.features.append(self._first_feature[image.key] + np.arange(image.features))


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def _lengths(arrays: list[np.ndarray]) -> np.ndarray:
    return np.array([len(array) for array in arrays], np.int64)
