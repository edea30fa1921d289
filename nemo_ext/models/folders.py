"""Finds a model's folder, here or on the hub, and the folders below it if it is an adapter."""

import re
from pathlib import Path

from nemo_ext.core.errors import UserError
from nemo_ext.system.files import read_json

SIDE_FILES = ("*.json", "*.jinja", "*.txt", "*.model")  # everything but weights
WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def locate(path: str, *, weights: bool = True) -> Path:
    """A local folder as it is; a hub name from the hub's cache, downloaded if need be."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) or folder.parent.is_dir():
        raise UserError(f"the model folder {path} does not exist")
    import huggingface_hub

    try:
        patterns = [*SIDE_FILES, "*.safetensors"] if weights else list(SIDE_FILES)
        return Path(huggingface_hub.snapshot_download(path, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises many unrelated types
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"the model {path} is not a folder, and the hub did not supply it: {reason}") from None


def portable_name(folder: str) -> str:
    """The hub name, for a folder in the hub's cache."""
    found = re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$", folder)
    return "/".join(found.groups()) if found else folder


def with_bases(folder: Path, *, weights: bool) -> list[Path]:
    """The folder and, while the last is an adapter alone, its base. Without `weights`, only as far as a config."""
    folders = [folder]
    while (folders[-1] / ADAPTER_CONFIG).exists():
        last = folders[-1]
        if has_weights(last) or (not weights and (last / "config.json").exists()):
            break
        name = read_json(last / ADAPTER_CONFIG).get("base_model_name_or_path")
        advice = f"set base_model_name_or_path in {last / ADAPTER_CONFIG}"
        if not name:
            raise UserError(f"{last} is an adapter that names no base model; {advice}")
        try:
            base = locate(str(name), weights=weights)
        except UserError as error:
            raise UserError(f"{last} is an adapter, and its base is missing: {error}; {advice}") from None
        if any(base.samefile(each) for each in folders):
            raise UserError(f"{last} is an adapter that is its own base; {advice}")
        folders.append(base)
    return folders


def has_weights(folder: Path) -> bool:
    """A whole model's, and not an adapter's."""
    return (folder / WEIGHTS_FILE).exists() or (folder / INDEX_FILE).exists()
