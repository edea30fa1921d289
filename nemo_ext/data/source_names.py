"""Finds which sources a dataset's rows are from, without parsing the rows into conversations."""

from collections import defaultdict

from nemo_ext.data.columns import Fields
from nemo_ext.data.rows import Rows


def rows_by_source(rows: Rows) -> dict[str, list[int]]:
    """Returns the indices of the rows from each source. That is a row's `data_source`, or else its dataset's name."""
    indices = defaultdict(list)
    for part, start in zip(rows.parts, rows.starts, strict=False):
        is_ignored = "data_source" in part.row_format.ignored
        values = dict.fromkeys(range(len(part.table))) if is_ignored else part.table.column("data_source")
        for index, value in values.items():
            indices[str(Fields({"data_source": value}).first("data_source") or part.name)].append(start + index)
    return dict(indices)
