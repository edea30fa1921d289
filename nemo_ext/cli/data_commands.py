"""The `nemo-ext data` subcommands, which inspect a dataset."""

import json
from typing import Annotated

import typer

from nemo_ext.cli.arguments import Json, Overrides, load

data = typer.Typer(help="Look at a dataset.", no_args_is_help=True, rich_markup_mode=None)


@data.command()
def check(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file, glob, folder or hub/name@split.")],
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(help="Also tokenise with this checkpoint's tokenizer.")] = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Print the first N rows as the model gets them.")] = 0,
    as_json: Json = False,
) -> None:
    """Read every row of a dataset as training would, and report its problems and statistics.

    Recipe overrides such as data.max_pixels=... apply.
    """
    from nemo_ext.cli.data_report import show_data_report
    from nemo_ext.commands.check_data import check_data

    report = check_data(load("tiny-grpo", ["algorithm.group_size=8", *(overrides or [])]), file, model, show)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show_data_report(report)
