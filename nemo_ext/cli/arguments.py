"""The command-line arguments that several commands share, and the loading of a recipe from them."""

from typing import TYPE_CHECKING, Annotated

import typer

from nemo_ext.config.requirements import require

if TYPE_CHECKING:
    from nemo_ext.config.schema import Recipe

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A shipped recipe's name, or a YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SourceName = Annotated[
    str | None, typer.Option(help="The source of the rows that have no data_source. By default the file's stem.")
]
Seed = Annotated[int, typer.Option(min=0, help="Seed for everything random.")]


def load(name: str, overrides: list[str] | None) -> "Recipe":
    """Loads a recipe with its overrides, checks that the installed packages are usable, and returns the recipe."""
    from nemo_ext.config.loading import load_recipe

    recipe = load_recipe(name, overrides or [])
    require()
    return recipe


def share_imports_with_workers(recipe: "Recipe") -> None:
    """Forks the server of the local runtime's workers now, so that it need not import torch and transformers again.

    A command calls this before it computes anything or starts a thread. It does nothing if the recipe runs on Ray.
    """
    from nemo_ext.runtime.fork_server import fork_early

    if not recipe.cluster.runs_on_ray:
        fork_early()
