"""Makes an imported recipe fit its GPUs. NeMo-RL's settings for memory do not mean the same here."""

import tempfile
from pathlib import Path

from nemo_ext.config.schema import Recipe
from nemo_ext.config.yaml_text import parse_yaml
from nemo_ext.errors import UserError
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.nemo_rl.importing import Imported
from nemo_ext.run.estimates.memory import estimate_memory
from nemo_ext.run.estimates.search import propose
from nemo_ext.run.plan import folder_with_config


def fit_to_its_gpus(imported: Imported) -> None:
    """Changes only how the work is done, and as little as it can. If that is not enough, the recipe needs attention."""
    if any(item.startswith("model.path") for item in imported.needs_you):
        return
    recipe = Recipe.model_validate(imported.recipe)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model = Pretrained(folder_with_config(recipe.model.path, Path(scratch)))
        except UserError as error:
            imported.needs_you.append(f"model.path: {error}")
            return
        try:
            problems = estimate_memory(recipe, model).problems
        except UserError as error:  # a layout that cannot work here
            problems = [str(error)]
        if not problems:
            return
        proposals = propose(recipe, model)
    least = min(proposals, key=lambda each: (len(each.overrides), each.peak_bytes), default=None)
    overrides = least.overrides if least else []
    if not overrides or any(override.startswith("cluster.") for override in overrides):
        imported.needs_you.append(f"it does not fit its GPUs: {problems[0]}; see what `nemo-ext plan` proposes")
        return
    for override in overrides:
        key, _, text = override.partition("=")
        section, _, name = key.partition(".")
        imported.recipe.setdefault(section, {})[name] = parse_yaml(text, override)
    imported.mechanics.append(f"{' '.join(overrides)} was added, since otherwise {problems[0]}")
