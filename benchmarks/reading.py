"""Measures the time to read the first batch, and the peak memory, for large JSONL, JSON, CSV and Parquet datasets.

Usage: python -m benchmarks.reading
"""

import base64
import csv
import io
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq

from nemo_ext.config.data import Data
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import RowEncoder
from nemo_ext.data.stream import Stream
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained

_BLOCK = 10_000


def write(path, count):
    """Writes a dataset of `count` rows, in the format that the path's suffix names.

    Every row holds its own PNG of about 1 KB.
    """
    PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (18, 18, 3), np.uint8)).save(
        png := io.BytesIO(), "PNG"
    )
    rows = (
        {"problem": f"Row {index}?", "answer": "7", "image": png.getvalue() + b"%d" % index} for index in range(count)
    )
    if path.suffix == ".parquet":
        schema = pa.schema({"problem": pa.string(), "answer": pa.string(), "image": pa.binary()})
        with pq.ParquetWriter(path, schema, compression="none") as writer:
            for _ in range(count // _BLOCK):
                writer.write_table(pa.Table.from_pylist([next(rows) for _ in range(_BLOCK)], schema))
        return
    rows = (row | {"image": base64.b64encode(row["image"]).decode()} for row in rows)
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["problem", "answer", "image"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            file.writelines("[,"[bool(index)] + json.dumps(row) for index, row in enumerate(rows))
            file.write("]")


def measure(path, model):
    """Opens the dataset at `path`, takes a shuffled batch of 512 rows, and prints the time and peak memory."""
    chat = Pretrained(model).chat
    start = time.perf_counter()
    dataset = Dataset(str(path), RowEncoder(Data(), chat, as_prompts=True))
    dataset.check_first_rows()
    dataset.rows.fingerprint()
    Stream(dataset, seed=0, shuffle=True).take(512)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    size = path.stat().st_size
    print(f"{path.suffix:9}{len(dataset):>10,} rows {size / 1e9:5.2f} GB: {seconds:5.1f} s, peak {peak / 1e9:.2f} GB")


def main():
    """Measures each file format at two sizes, each in a new process so that the peak memory is its own."""
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        write_demo_model(model)
        for suffix in (".jsonl", ".json", ".csv", ".parquet"):
            for count in (100_000, 1_000_000):
                write(path := Path(scratch) / f"rows{suffix}", count)
                process = multiprocessing.get_context("spawn").Process(target=measure, args=(path, model))
                process.start()
                process.join()
                path.unlink()


if __name__ == "__main__":
    main()
