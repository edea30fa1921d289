"""Import paths of earlier releases, which users' recipes, rewards and tools may hold."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A package's modules move with it.
MOVED = {
    "nemo_ext.rewards": "nemo_ext.envs.rewards",
    "nemo_ext.tools": "nemo_ext.envs.tools",
    "nemo_ext.jobs": "nemo_ext.run",
    "nemo_ext.checkpoints": "nemo_ext.run.checkpoints",
    "nemo_ext.monitor": "nemo_ext.run.monitor",
    "nemo_ext.planning": "nemo_ext.run.estimates",
    "nemo_ext.kernels": "nemo_ext.models.kernels",
    "nemo_ext.cluster.slurm": "nemo_ext.runtime.slurm",
    "nemo_ext.ray_session": "nemo_ext.runtime.ray_session",
}


class OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes an old name import the very module that has the new one, so that its classes are the same."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        new_name = _new_name(name)
        if new_name is None or importlib.util.find_spec(new_name) is None:
            return None
        return ModuleSpec(name, self, loader_state=new_name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def _new_name(name: str) -> str | None:
    for old, new in MOVED.items():
        if name == old or name.startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None
