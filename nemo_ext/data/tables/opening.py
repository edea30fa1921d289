"""Opens a recipe's data path, which is a file, a glob, a folder or a Hugging Face dataset, with the right readers."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path

from nemo_ext.config.data import Columns
from nemo_ext.core.errors import UserError
from nemo_ext.data.tables.csv_table import CsvTable
from nemo_ext.data.tables.json_table import JsonTable
from nemo_ext.data.tables.storage import Storage
from nemo_ext.data.tables.table import Table

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".csv", ".tsv")


@dataclass(frozen=True)
class TableOptions:
    """The options that the readers of data files need in order to open a file and index its rows."""

    storage: Storage  # the open files that all tables of the dataset share
    columns: Columns  # the recipe's column names, by which a CSV header is recognised
    encoding: str | None  # of a text file without a byte order mark; None stands for UTF-8
    item_keys: tuple[str, ...]  # set if each JSON row is a list of objects with one of these keys; see `JsonTable`
    revisions: dict[str, str]  # the commit of each Hub dataset; see `HubTable`


def is_on_the_hub(name: str) -> bool:
    """Whether a data path looks like a Hugging Face Hub dataset, `owner/dataset`, and not like a local path.

    No request is made to the Hub.
    """
    looks_like_it = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(:[\w.-]+)?(@.+)?", name)
    return bool(looks_like_it and not Path(looks_like_it[1]).exists() and not name.lower().endswith(_SUFFIXES))


def open_tables(name: str, options: TableOptions) -> list[Table]:
    """Opens a data path. Returns a reader of rows for each file that it matches, or one for a Hub dataset.

    `name` is a file, a folder, a glob or the name of a Hugging Face dataset. Raises `UserError` if it matches nothing.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return [_open_file(path, options)]
    if path.is_dir():
        files = _data_files(path)
    elif is_on_the_hub(name) or ("@" in name and Path(name.rpartition("@")[0]).is_dir()):
        from nemo_ext.data.tables.arrow_tables import HubTable

        return [HubTable(name, options.revisions)]
    elif not (files := [Path(each) for each in sorted(glob.glob(str(path), recursive=True)) if Path(each).is_file()]):
        raise UserError(f"the data file {name} does not exist")
    return [_open_file(file, options) for file in files]


def _data_files(folder: Path) -> list[Path]:
    """Lists the data files in a folder, or in its `data` subfolder if it has none itself.

    Raises `UserError` if there are none, or if their names show a mix of training, validation and test splits.
    """

    def is_data(path: Path) -> bool:
        return path.suffix.lower() in _SUFFIXES and not path.name.startswith((".", "_", "dataset_info"))

    files = sorted(filter(is_data, folder.iterdir())) or sorted(filter(is_data, folder.glob("data/*")))
    if not files:
        raise UserError(f"the folder {folder} has no {', '.join(_SUFFIXES)} file")
    splits = {found[0] for file in files if (found := re.search(r"(?<![a-z])(train|val|test)", file.stem.lower()))}
    if len(splits) > 1:
        raise UserError(
            f"the folder {folder} mixes the splits {', '.join(sorted(splits))}; name one, as {folder}@train"
        )
    return files


def _open_file(path: Path, options: TableOptions) -> Table:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise UserError(f"{path}: a data file must end in one of {', '.join(_SUFFIXES)}")
    if suffix == ".parquet":
        from nemo_ext.data.tables.arrow_tables import ParquetTable

        return ParquetTable(path, options.storage)
    if suffix in (".csv", ".tsv"):
        return CsvTable(path, options.storage, options.encoding, options.columns)
    return JsonTable(path, options.storage, options.encoding, options.item_keys)
