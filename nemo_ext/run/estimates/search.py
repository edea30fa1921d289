"""Looks for settings that fit, as close as possible to a recipe that does not."""

import itertools
from contextlib import suppress

from nemo_ext.config.schema import Recipe
from nemo_ext.errors import UserError
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.estimates.memory import estimate_memory

_POWERS = (1, 2, 4, 8, 16, 32)


def propose(recipe: Recipe, model: Pretrained, count: int = 3) -> list[list[str]]:
    """Lists of overrides, on the fewest nodes that work and with the fewest changes."""
    if not recipe.cluster.has_gpus:
        return []
    for nodes in (recipe.cluster.nodes * factor for factor in _POWERS):
        found = []
        for *sizes, offload in itertools.product(_POWERS[:4], _POWERS[:3], _POWERS[:5], _POWERS, (0.0, 1.0)):
            parallel = dict(zip(("tensor", "context", "pipeline", "expert"), sizes, strict=True))
            changes: dict[str, dict] = {
                "cluster": {"nodes": nodes},
                "parallel": {**parallel, "stage_layers": None},
                "train": {"optimizer_offload": offload, "recompute": True},
                "rollout": {"tensor": None},
            }
            candidate = recipe
            for section, values in changes.items():
                candidate = candidate.changed(section, **values)
            with suppress(UserError):
                if (estimate := estimate_memory(candidate, model)).fits:
                    overrides = [
                        f"{section}.{key}={'null' if value is None else str(value).lower()}"
                        for section, values in changes.items()
                        for key, value in values.items()
                        if getattr(getattr(recipe, section), key) != value
                    ]
                    found.append((len(overrides), estimate.peak, overrides))
        if found:
            return [overrides for *_, overrides in sorted(found)[:count]]
    return []
