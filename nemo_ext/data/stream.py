"""The order in which rows are drawn. A few counters say what comes next, so a run resumes exactly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from nemo_ext.core.errors import UserError
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import Example

_WINDOW_BYTES = 2**31  # of parquet that is read at once to be shuffled together


class _Lane:
    """Endless epochs over some blocks of rows, each given as its first row, its rows and its bytes."""

    def __init__(self, blocks: list[tuple[int, int, int]], seed: list[int] | None) -> None:
        self._blocks, self._seed = blocks, seed
        self.size = sum(rows for _, rows, _ in blocks)
        self._order = lru_cache(2)(self._shuffled)  # looking ahead crosses into the next epoch

    def row(self, position: int) -> int:
        epoch, offset = divmod(position, self.size)
        return int(self._order(epoch)[offset])

    def _shuffled(self, epoch: int) -> np.ndarray:
        ranges = [np.arange(start, start + rows) for start, rows, _ in self._blocks]
        if self._seed is None:
            return np.concatenate(ranges)
        random = np.random.default_rng([*self._seed, epoch])
        sizes = np.array([size for *_, size in self._blocks])
        if sizes.sum() <= _WINDOW_BYTES:
            return random.permutation(np.concatenate(ranges))
        # Otherwise the first step would touch, and so copy, every row group. Cheap rows spread over all windows.
        windows = int(sizes.sum() // _WINDOW_BYTES) + 1
        order = random.permutation(len(sizes))
        window_of = np.empty(len(sizes))
        window_of[order] = sizes[order].cumsum() * windows // (sizes.sum() + 1)
        places = [
            window + random.random(len(rows)) if size else windows * random.random(len(rows))
            for rows, size, window in zip(ranges, sizes, window_of, strict=True)
        ]
        return np.concatenate(ranges)[np.concatenate(places).argsort()]


class Stream:
    """Draws rows without end, mixing the sources by weight."""

    def __init__(self, dataset: Dataset, seed: int, shuffle: bool) -> None:
        self.dataset, self._weights = dataset, np.array(dataset.rows.weights)
        blocks: list[list[tuple[int, int, int]]] = [[] for _ in self._weights]
        for part, start in zip(dataset.rows.parts, dataset.rows.starts, strict=False):
            for rows, size in part.table.blocks():
                blocks[part.lane].append((start, rows, size))
                start += rows
        self._lanes = [_Lane(own, [seed, index] if shuffle else None) for index, own in enumerate(blocks)]
        self._positions, self._drawn = [0] * len(blocks), [0] * len(blocks)

    def take(self, count: int) -> list[Example]:
        """The next usable rows. The rows after them are prepared ahead."""
        return [example for example, _ in self.take_counting(count)]

    def take_counting(self, count: int) -> list[tuple[Example, int]]:
        """As `take`, with how far each row advances `rows_passed`."""
        self.dataset.prepare(self._upcoming(count + 1))
        taken = []
        with self._rewinding_on_errors():
            for _ in range(count):
                before = self.rows_passed
                taken.append((self._next(self._furthest_behind(self._drawn)), self.rows_passed - before))
        self.dataset.prepare(self._upcoming(count + 1))
        return taken

    @property
    def rows_passed(self) -> int:
        """The rows that have been drawn or set aside, in all epochs."""
        return sum(self._positions)

    @contextmanager
    def _rewinding_on_errors(self) -> Iterator[None]:
        """Rows that were taken for a step that fails will be taken again."""
        before = self.state_dict()
        try:
            yield
        except UserError:
            self.load_state_dict(before)
            raise

    def _furthest_behind(self, drawn: list[int]) -> int:
        """Drawing from that source gives every batch the mix."""
        return int(((np.array(drawn) + 0.5) / self._weights).argmin())

    def _upcoming(self, count: int) -> Iterator[int]:
        """The next rows, if all turn out to be usable."""
        drawn = list(self._drawn)
        for _ in range(count):
            lane = self._furthest_behind(drawn)
            yield self._lanes[lane].row(self._positions[lane] + drawn[lane] - self._drawn[lane])
            drawn[lane] += 1

    def _next(self, lane: int) -> Example:
        for _ in range(2 * self._lanes[lane].size):
            self._positions[lane] += 1
            if example := self.dataset.example(self._lanes[lane].row(self._positions[lane] - 1)):
                self._drawn[lane] += 1
                self._pass_unusable_rows(lane)
                return example
        path = next(part.source.path for part in self.dataset.rows.parts if part.lane == lane)
        raise UserError(f"no row of {path} is usable")

    def _pass_unusable_rows(self, lane: int) -> None:
        """Moves on to the lane's next usable row, so that an epoch has ended once its last usable row is drawn."""
        while self.dataset.will_set_aside(row := self._lanes[lane].row(self._positions[lane])):
            self.dataset.example(row)  # which reports it
            self._positions[lane] += 1

    def state_dict(self) -> dict[str, Any]:
        """The counters that a checkpoint needs in order to draw the same rows next."""
        return {"positions": list(self._positions), "drawn": list(self._drawn)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues from saved counters, which assume the same data and seed."""
        self._positions, self._drawn = list(state["positions"]), list(state["drawn"])
