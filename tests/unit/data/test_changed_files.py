"""A data file that changes while it is being read stops the run, whatever its format."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_ext.config.data import Data
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import RowEncoder
from nemo_ext.data.tables.table import DataChanged
from tests.support.batches import write_rows

WRITERS = {
    "rows.jsonl": lambda path, words: write_rows(path, [{"question": word} for word in words]),
    "rows.json": lambda path, words: path.write_text(str([{"question": word} for word in words]).replace("'", '"')),
    "rows.csv": lambda path, words: path.write_text("\n".join(["question", *words])),
    "wide.tsv": lambda path, words: path.write_text("\n".join(["question", *words]), encoding="utf-16"),
    "rows.parquet": lambda path, words: pq.write_table(pa.table({"question": words}), path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("change", ["same size", "shorter", "replaced", "removed"])
def test_a_rewritten_file_is_an_error_that_is_not_skipped_and_a_touched_one_is_none(name, change, model, tmp_path):
    path, write = tmp_path / name, WRITERS[name]
    write(path, ["ant", "bee", "cat"])
    dataset = Dataset(str(path), RowEncoder(Data(on_bad_row="skip"), model.chat, as_prompts=True))
    dataset.rows.fingerprint()
    os.utime(path, (1, 1))
    assert dataset.example(1).sample.messages[0].text == "bee"

    if change in ("replaced", "removed"):
        path.unlink()
    if change != "removed":
        write(path, ["ox"] if change == "shorter" else ["cat", "bee", "ant"])
    with pytest.raises(DataChanged, match=f"{name} was {'removed' if change == 'removed' else 'changed'}"):
        dataset.example(2)
