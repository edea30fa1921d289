"""Describes what the importable nemo_ext offers to recipes, scripts and programs."""

import inspect
import typing

import typer.main

from nemo_ext import Learner
from nemo_ext.cli.commands import app
from nemo_ext.config.loading import SHIPPED, shipped_recipes
from nemo_ext.config.schema import Recipe
from nemo_ext.demo.splits import SPLITS
from nemo_ext.envs.rewards.builtin import BUILT_IN as REWARDS
from nemo_ext.envs.tools.builtin import BUILT_IN as TOOLS
from nemo_ext.runtime.slurm import Site


def surface():
    """Lists of names, by kind. A later release may add to each list, and may take nothing away."""
    learner = {name: getattr(Learner, name) for name in ("__init__", "__enter__", "__exit__", "step", "export")}
    configs = SHIPPED / "configs"
    return {
        "commands": list(_commands(typer.main.get_command(app), "nemo-ext")),
        "recipe keys": list(_keys(Recipe.model_json_schema())),
        "site keys": list(_keys(Site.model_json_schema())),
        "recipes": list(shipped_recipes()),
        "configs": sorted(str(path.relative_to(configs)) for path in configs.rglob("*.yaml")),
        "demo data": list(SPLITS),
        "rewards": [*REWARDS, *_options(REWARDS)],
        "tools": list(_arguments(TOOLS)),
        "Learner": list(_arguments(learner)),
    }


def _commands(command, name):
    yield name
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for place, argument in enumerate(arguments):
        yield f"{name}: argument {place} is {argument.name}"
    for option in command.params:
        if option not in arguments:
            yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")


def _keys(root, node=None, key=""):
    """Each dotted key, with its default and with each value that it lists."""
    node = root if node is None else node
    if "$ref" in node:
        yield from _keys(root, root["$defs"][node["$ref"].rpartition("/")[2]], key)
    for choice in node.get("anyOf", []):
        yield from _keys(root, choice, key)
    if "items" in node:
        yield from _keys(root, node["items"], key)
    yield from (f"{key} may be {value}" for value in node.get("enum", []))
    for name, inner in node.get("properties", {}).items():
        dotted = f"{key}.{name}" if key else name
        yield dotted
        if isinstance(inner.get("default"), str | float | int):
            yield f"{dotted} is {inner['default']} by default"
        yield from _keys(root, inner, dotted)


def _options(functions):
    for name, function in functions.items():
        for parameter in inspect.signature(function).parameters.values():
            if parameter.default is not parameter.empty:
                yield f"{name}: option {parameter.name}"
                if typing.get_origin(parameter.annotation) is typing.Literal:
                    yield from (f"{name}: {parameter.name} may be {x}" for x in typing.get_args(parameter.annotation))


def _arguments(functions):
    for name, function in functions.items():
        for place, parameter in enumerate(inspect.signature(function).parameters):
            yield f"{name}: argument {place} is {parameter}"
