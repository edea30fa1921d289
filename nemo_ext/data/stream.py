"""Draws training rows from a dataset: shuffles each epoch, and mixes the data sources by weight.

The order depends only on the seed and on two counters for each source, so a run resumes exactly from a checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from nemo_ext.core.errors import UserError
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import Example

_WINDOW_BYTES = 2**31  # Parquet data is shuffled in windows of about this size


class _RowOrder:
    """The order in which training draws a set of dataset rows that are shuffled together, over endless epochs.

    That set, a shuffle group, is one data source if the sources have weights, and otherwise all of them. Each of
    `blocks` is a range of rows, given as its first row, its row count and its size in bytes. A `seed` of None turns
    shuffling off.
    """

    def __init__(self, blocks: list[tuple[int, int, int]], seed: list[int] | None) -> None:
        self._blocks, self._seed = blocks, seed
        self.size = sum(rows for _, rows, _ in blocks)
        self._order = lru_cache(2)(self._shuffled)  # two epochs, since prefetching reaches into the next

    def row(self, position: int) -> int:
        """Returns the dataset index of the row that is drawn at `position`, which counts on through all epochs."""
        epoch, offset = divmod(position, self.size)
        return int(self._order(epoch)[offset])

    def _shuffled(self, epoch: int) -> np.ndarray:
        """Returns the dataset indices of all the rows that are shuffled together, in their order for one epoch."""
        ranges = [np.arange(start, start + rows) for start, rows, _ in self._blocks]
        if self._seed is None:
            return np.concatenate(ranges)
        random = np.random.default_rng([*self._seed, epoch])
        sizes = np.array([size for *_, size in self._blocks])
        if sizes.sum() <= _WINDOW_BYTES:
            return random.permutation(np.concatenate(ranges))
        # A full shuffle would make the first step read, and so copy, every Parquet row group. So the row groups are
        # assigned to windows at random, and rows are shuffled within a window. Rows of other formats go anywhere.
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
    """An endless, resumable source of tokenised training rows, which mixes the dataset's sources by weight.

    Rows that cannot be trained on are passed over. With `shuffle`, each epoch has a new order.
    """

    def __init__(self, dataset: Dataset, seed: int, shuffle: bool) -> None:
        self.dataset, self._weights = dataset, np.array(dataset.rows.weights)
        blocks: list[list[tuple[int, int, int]]] = [[] for _ in self._weights]
        for part, start in zip(dataset.rows.parts, dataset.rows.starts, strict=False):
            for rows, size in part.table.blocks():
                blocks[part.shuffle_group].append((start, rows, size))
                start += rows
        self._orders = [_RowOrder(own, [seed, index] if shuffle else None) for index, own in enumerate(blocks)]
        # For each shuffle group: the rows consumed, and how many of those were usable and returned.
        self._positions, self._drawn = [0] * len(blocks), [0] * len(blocks)

    def take(self, count: int) -> list[Example]:
        """Returns the next `count` usable training rows, tokenised, and starts to prefetch the rows after them."""
        return [example for example, _ in self.take_with_row_counts(count)]

    def take_with_row_counts(self, count: int) -> list[tuple[Example, int]]:
        """Returns the next `count` usable rows, each paired with the number of dataset rows consumed to draw it.

        That number is 1 plus the unusable rows that were passed over, and is how far the row advances `rows_passed`.
        """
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
        """The number of rows consumed so far over all epochs, including those that were left out as unusable."""
        return sum(self._positions)

    @contextmanager
    def _rewinding_on_errors(self) -> Iterator[None]:
        """Rewinds the position in the training data if the `with` block raises `UserError`, so its rows are redrawn."""
        before = self.state_dict()
        try:
            yield
        except UserError:
            self.load_state_dict(before)
            raise

    def _furthest_behind(self, drawn: list[int]) -> int:
        """Returns the index of the data source that is furthest below its weighted share of the rows drawn.

        Always drawing from that source gives every batch the configured mix. Sources without weights count as one.
        """
        return int(((np.array(drawn) + 0.5) / self._weights).argmin())

    def _upcoming(self, count: int) -> Iterator[int]:
        """Yields the dataset indices of the next `count` rows, assuming that all are usable, without advancing."""
        drawn = list(self._drawn)
        for _ in range(count):
            shuffle_group = self._furthest_behind(drawn)
            yield self._orders[shuffle_group].row(
                self._positions[shuffle_group] + drawn[shuffle_group] - self._drawn[shuffle_group]
            )
            drawn[shuffle_group] += 1

    def _next(self, shuffle_group: int) -> Example:
        """Draws the next usable training row of one data source. Raises `UserError` if it has none.

        `shuffle_group` is the source's index. Sources without weights count as one.
        """
        for _ in range(2 * self._orders[shuffle_group].size):
            self._positions[shuffle_group] += 1
            if example := self.dataset.example(self._orders[shuffle_group].row(self._positions[shuffle_group] - 1)):
                self._drawn[shuffle_group] += 1
                self._pass_unusable_rows(shuffle_group)
                return example
        path = next(part.source.path for part in self.dataset.rows.parts if part.shuffle_group == shuffle_group)
        raise UserError(f"no row of {path} is usable")

    def _pass_unusable_rows(self, shuffle_group: int) -> None:
        """Advances a data source to its next usable row, so that an epoch ends with its last usable row.

        `shuffle_group` is the source's index. Sources without weights count as one.
        """
        while self.dataset.will_set_aside(row := self._orders[shuffle_group].row(self._positions[shuffle_group])):
            self.dataset.example(row)  # logs and counts the unusable row
            self._positions[shuffle_group] += 1

    def state_dict(self) -> dict[str, Any]:
        """Returns the position in the training data, which a checkpoint saves so that a resumed run continues there."""
        return {"positions": list(self._positions), "drawn": list(self._drawn)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the position in the training data from `state_dict`. The data and the seed must be unchanged."""
        self._positions, self._drawn = list(state["positions"]), list(state["drawn"])
