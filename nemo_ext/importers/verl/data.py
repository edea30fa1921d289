"""Translates verl's dataset settings, and the length of the run in steps and epochs."""

import os
from pathlib import Path

from nemo_ext.config.data import Data, as_sources
from nemo_ext.core.errors import UserError
from nemo_ext.data.rows import Rows
from nemo_ext.importers.imported import ImportedRecipe
from nemo_ext.importers.verl.placeholders import for_display, is_known
from nemo_ext.importers.verl.settings import Settings

# For each verl key that names a column: the key in the recipe's `data.columns`, and the column's usual name.
_COLUMNS = {
    "data.prompt_key": ("prompt", "prompt"),
    "data.messages_key": ("prompt", "messages"),
    "data.response_key": ("answer", None),
    "data.image_key": ("images", "images"),
    "data.video_key": ("videos", "videos"),
}
# `run.steps` must have a value, so a run that is limited only by its epochs gets this large one.
_NO_LIMIT = 1_000_000


def translate_data(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates verl's data files, column names, length limit and image size limits into the recipe.

    File paths are copied unchanged. A file that does not exist on this machine is reported as needing attention.
    """
    ours.set(data={"train": _files(theirs, "data.train_files"), "validation": _files(theirs, "data.val_files")})
    if "train" not in ours.recipe["data"]:
        ours.needs_attention.append("data.train: no data.train_files was given")
    length = theirs.take("data.max_length" if theirs.is_sft else "data.max_prompt_length", int)
    ours.set(data={"max_tokens": length, "shuffle": theirs.take("data.shuffle", bool)})
    columns = {}
    for name, (column, usual) in _COLUMNS.items():
        # A column with its usual name is left out of the recipe: it is found automatically, and a file may lack it.
        if (value := theirs.take(name, str, usual)) != usual:
            columns[column] = value
    for name, column in (("data.prompt_dict_keys", "prompt"), ("data.response_dict_keys", "answer")):
        if column in columns and (inner := theirs.take(name, list)):
            columns[column] = ".".join([columns[column], *inner])
    if theirs.peek("data.multiturn.enable"):
        columns = {"prompt": theirs.peek("data.messages_key", "messages")}
    options = theirs.take_section("data.apply_chat_template_kwargs")
    ours.set(data={"columns": columns or None, "template_options": options or None})
    ours.set(data={key: theirs.take(f"data.mm_processor_kwargs.{key}", int) for key in ("min_pixels", "max_pixels")})
    is_filtered = theirs.take("data.filter_overlong_prompts", bool)
    if is_filtered or theirs.peek("data.truncation", "error") == "error":
        theirs.irrelevant("data.truncation", "rows that are too long are set aside")
    else:
        theirs.differs("data.truncation", "rows that are too long are set aside here, not cut")
    if theirs.peek("data.shuffle") and str(theirs.peek("data.val_max_samples", -1)).isdecimal():
        theirs.differs("data.val_max_samples", "the first rows are validated here, and verl picks as many at random")
    if (most := theirs.take("data.val_max_samples", int, -1)) > 0:
        ours.set(validation={"max_rows": most})


def translate_length(theirs: Settings, ours: ImportedRecipe) -> int | None:
    """Sets the recipe's `run.steps` and `run.epochs` from verl's settings, and returns the number of steps.

    Returns None if verl's settings give no number of steps and the training rows cannot be counted. The data and the
    batch size must be in the recipe already.
    """
    batch, epochs = ours.recipe["algorithm"]["prompts_per_step"], theirs.take("trainer.total_epochs", float)
    steps = theirs.take("trainer.total_training_steps", int)
    if prompts := theirs.take("apart.total_rollout_steps", int):
        steps = max(prompts // batch, 1)
    ours.set(run={"steps": steps or _NO_LIMIT, "epochs": epochs})
    rows = _count_rows(ours)
    if "dynamic_sampling" in ours.recipe["algorithm"] and theirs.peek("trainer.use_v1"):
        # verl's epoch is then a number of trained steps, whereas `run.epochs` counts every row that is drawn.
        del ours.recipe["run"]["epochs"]
        if not rows:
            ours.needs_attention.append(
                f"run.steps: with filter_groups, verl ends after {epochs:g} times the training rows over {batch} "
                "steps; the rows could not be counted here, so set at most that"
            )
    if rows:
        # verl drops each epoch's last, partial batch.
        ours.set(run={"steps": min(steps or _NO_LIMIT, max(int(rows // batch * epochs), 1))})
        return ours.recipe["run"]["steps"]
    return steps


def _files(theirs: Settings, name: str) -> str | list[str] | None:
    """Returns the path or paths of the verl setting `name`, and warns the user of any that cannot be found.

    A path may be missing on this machine, or depend on a value that only running verl's shell script would reveal.
    """
    value = theirs.peek(name)
    paths = [str(path) for path in (value if isinstance(value, list) else [value]) if path is not None]
    if not all(map(is_known, paths)):
        theirs.needs_attention(name, "is not known without running the script; give its variables with --env")
    elif missing := [path for path in paths if not os.path.exists(os.path.expanduser(path))]:
        theirs.needs_attention(name, f"{Path(missing[0]).name} is not here, and `nemo-ext plan` reads it")
    theirs.translated(name)
    paths = [for_display(path) for path in paths]
    return paths[0] if len(paths) == 1 else paths or None


def _count_rows(ours: ImportedRecipe) -> int | None:
    """Returns the number of rows in the recipe's training files, or None if they are missing or unreadable."""
    data = Data.model_validate(ours.recipe["data"])
    sources = as_sources(data.train)
    if not sources or not all(os.path.isfile(os.path.expanduser(source.path)) for source in sources):
        return None
    try:
        return len(Rows(sources, data))
    except UserError as error:
        ours.needs_attention.append(f"data.train: {error}")
        return None
