"""Routes: the MoE experts that an engine chose for each token, as an array of [positions, layers, top_k]."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nemo_ext.core.stored import InMemory, Stored


class Stretch(NamedTuple):
    """The routes of consecutive positions: rows `start` to `stop` of one array in a stored list of arrays."""

    arrays: Stored[Sequence[np.ndarray]]
    array: int  # its index in the list
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class StoredRoutes:
    """Routes that stay in an object store, since they are many times the size of their tokens.

    The driver cuts and joins them without fetching any. `np.asarray` fetches them, and so does any index but a slice.
    """

    stretches: tuple[Stretch, ...]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Routes":
        if not isinstance(index, slice) or index.step not in (None, 1):
            return np.asarray(self)[index]
        first, last, _ = index.indices(len(self))
        kept, position = [], 0
        for arrays, array, start, stop in self.stretches:
            begin, end = start + max(first - position, 0), min(stop, start + last - position)
            if begin < end:
                kept.append(Stretch(arrays, array, begin, end))
            position += stop - start
        return StoredRoutes(tuple(kept), (max(last - first, 0), *self.shape[1:]), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        fetched = {arrays: arrays.get() for arrays in {each.arrays for each in self.stretches}}
        pieces = [fetched[arrays][array][start:stop] for arrays, array, start, stop in self.stretches]
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *pieces], dtype=dtype)


type Routes = np.ndarray | StoredRoutes


def join_routes(pieces: Iterable[Routes | None]) -> Routes | None:
    """Concatenates routes, without fetching stored ones. Returns None if every piece is None."""
    given = [each for each in pieces if each is not None]
    if not any(isinstance(each, StoredRoutes) for each in given):
        return np.concatenate(given) if given else None
    stretches: list[Stretch] = []
    for each in given:
        stretches += each.stretches if isinstance(each, StoredRoutes) else [Stretch(InMemory([each]), 0, 0, len(each))]
    dtype = np.result_type(*{each.dtype for each in given})
    return StoredRoutes(tuple(stretches), (sum(map(len, given)), *given[0].shape[1:]), dtype)


def why_invalid(routes: Routes, experts: int | None) -> str | None:
    """Describes the first route that does not name top_k different experts, or returns None if all of them do.

    `experts` is the number in a layer, if known. Megatron sizes its all-to-all for top_k different experts for each
    token, and with fewer its ranks hang or read stale memory. The trainer does not check, so routes are checked where
    they enter a run: in an engine, or when they are read from a file.
    """
    # Comparing whole columns is several times as fast as sorting each token's few choices.
    choices = np.ascontiguousarray(np.moveaxis(np.asarray(routes), -1, 0))
    is_wrong = choices.min(0) < 0
    if experts is not None:
        is_wrong |= choices.max(0) >= experts
    for index in range(1, len(choices)):
        is_wrong |= (choices[:index] == choices[index]).any(0)
    if not is_wrong.any():
        return None
    token, layer = np.argwhere(is_wrong)[0]
    wanted = f"{len(choices)} different experts" + ("" if experts is None else f" of {experts}")
    return f"a route in layer {layer} is {choices[:, token, layer].tolist()}, but must name {wanted}"
