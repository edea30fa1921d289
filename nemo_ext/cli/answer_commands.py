"""The `eval` and `generate` commands, which have a model answer rows without training it."""

import itertools
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nemo_ext.cli.arguments import Json, Overrides, RecipeName, SourceName, load, share_imports_with_workers
from nemo_ext.config.data import Source, Sources, as_sources
from nemo_ext.core.errors import UserError

_WEIGHTS = "A checkpoint, a run or a Hugging Face folder. By default model.path."


def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    checkpoint: Annotated[
        list[Path] | None, typer.Option(help=f"{_WEIGHTS} Repeat it to compare with the first.")
    ] = None,
    baseline: Annotated[bool, typer.Option("--baseline", help="Score model.path too, as the first.")] = False,
    data: Annotated[
        list[str] | None, typer.Option(help="Rows in place of data.validation. It may be repeated.")
    ] = None,
    source: Annotated[
        list[str] | None,
        typer.Option(help="The source of the rows that have no data_source: once for all files, or once for each."),
    ] = None,
    tools: Annotated[bool, typer.Option(help="Whether the recipe's tools are offered.")] = True,
    out: Annotated[
        Path | None,
        typer.Option(help="The answers, or a folder for several files of them. By default in run.dir/eval/."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Score models on held-out rows.

    Prints the accuracy with its confidence interval, pass@k, and the paired differences between models. The answers are
    written to a file.
    """
    settings = load(recipe, overrides).changed("data", train=None).without_a_teacher()
    if not (data or settings.data.validation):
        raise UserError("data.validation is required: it names the rows to score")
    from nemo_ext.cli.tables import show_comparison, show_evaluation
    from nemo_ext.commands.demo_assets import with_demo_assets, with_demo_data
    from nemo_ext.commands.evaluate import difference, evaluate
    from nemo_ext.commands.sampling import choose_weights, hint_at_trained_model

    share_imports_with_workers(settings)
    run = Path(settings.run.dir).expanduser()
    if not checkpoint:
        hint_at_trained_model(settings)
    given = [None, *(checkpoint or ())] if baseline or not checkpoint else [*checkpoint]
    chosen = [choose_weights(settings, each) for each in given]
    named: list[Sources] = [*data] if data else [settings.data.validation or ""]
    files = _with_sources([with_demo_data(each, run / "assets", settings.run.seed) for each in named], source or [])
    outs = _answer_files(out, run / "eval", len(chosen), len(files))
    with redirect_stdout(sys.stderr):  # a warm-up's progress is not part of the result
        models = [(with_demo_assets(own, run / "assets"), weights) for own, weights in chosen]
        first, *others = by_model = evaluate(models, files, outs, tools)

    names = [each if isinstance(each, str) else "data.validation" for each in named]
    result: dict[str, Any] = first[0].summary
    if is_a_comparison := bool(others) or len(files) > 1:
        result = {"results": [], "differences": []}
        for place, name in enumerate(names):
            result["results"] += [{"data": name} | own[place].summary for own in by_model]
            result["differences"] += [{"data": name} | difference(first[place], own[place]) for own in others]
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        (show_comparison if is_a_comparison else show_evaluation)(result)


def _with_sources(files: list[Sources], names: list[str]) -> list[Sources]:
    """Returns the datasets of `eval` under the names from `--source`, of which there is one for all or one for each."""
    if not names:
        return files
    if len(names) not in (1, len(files)):
        raise UserError(f"--source is given {len(names)} times for {len(files)} files; give it once, or once for each")
    return [
        [each.model_copy(update={"name": name}) for each in as_sources(file)]
        for file, name in zip(files, itertools.cycle(names), strict=False)
    ]


def _answer_files(out: Path | None, default: Path, models: int, files: int) -> list[list[Path]]:
    """Returns the file to which `eval` writes the answers of each model to each dataset, by model and then by dataset.

    `out` is the file itself if only one is needed, and otherwise a folder in which unused numbered names are chosen.
    """
    if out and models == files == 1:
        return [[out]]
    if out and out.is_file():
        raise UserError(f"with several checkpoints or files, --out must name a folder, and {out} is a file")
    numbered = ((out or default) / f"answers-{number}.jsonl" for number in itertools.count(1))
    unused = (path for path in numbered if not path.exists())
    return [[next(unused) for _ in range(files)] for _ in range(models)]


def generate(
    recipe: RecipeName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Prompts, in any supported shape.")],
    out: Annotated[Path, typer.Option(help="The JSONL file to write, or to go on with.")],
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(help=_WEIGHTS)] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="For each row. By default algorithm.group_size.")] = None,
    keep: Annotated[
        Literal["all", "right", "best", "prompts"],
        typer.Option(help="Every answer, the right ones, each row's best, or the rows themselves."),
    ] = "all",
    min_accuracy: Annotated[
        float | None, typer.Option(help="Only rows with at least this share of right answers.")
    ] = None,
    max_accuracy: Annotated[float | None, typer.Option(help="Only rows with at most this share.")] = None,
    source: SourceName = None,
) -> None:
    """Sample and score answers to a file of prompts.

    The answers are written as rows that train can read. After an interruption, the same command continues where it
    stopped.
    """
    settings = load(recipe, overrides).changed("data", train=None, validation=None).without_a_teacher()
    from nemo_ext.commands.demo_assets import with_demo_assets, with_demo_data
    from nemo_ext.commands.generating.generate import generate
    from nemo_ext.commands.generating.rows import Selection
    from nemo_ext.commands.sampling import choose_weights, hint_at_trained_model

    share_imports_with_workers(settings)
    assets = Path(settings.run.dir).expanduser() / "assets"
    if checkpoint is None:
        hint_at_trained_model(settings)
    settings, checkpoint = choose_weights(settings, checkpoint)
    file, samples = with_demo_data(file, assets, settings.run.seed), samples or settings.algorithm.group_size
    selection = Selection(keep, min_accuracy, max_accuracy)
    done = generate(
        with_demo_assets(settings, assets), checkpoint, Source(path=file, name=source), out, samples, selection
    )

    mean = done.reward_sum / max(done.answers - done.failed, 1)
    print(f"{done.rows - done.unusable} rows got {done.answers} answers, with a mean reward of {mean:.3f}")
    if done.unusable:
        print(f"{done.unusable} rows could not be used; `nemo-ext data check` names them")
    if done.failed:
        print(f"{done.failed} answers have no reward")
    print(f"{done.lines} rows are in {out}")
