"""`nemo-ext demo`: SFT teaches a tiny model the answer format, and GRPO then teaches it to name a shape's colour."""

import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

from nemo_ext.commands.demo_assets import with_demo_assets
from nemo_ext.commands.train import Training, train
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.demo.colours import COLOURS
from nemo_ext.demo.splits import write_split
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.run.monitor.report import write_report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoResult:
    """The demo's accuracies on held-out pictures, and the paths of its output."""

    before: float  # the accuracy before GRPO
    after: float  # the accuracy after GRPO
    blanked: float  # the accuracy after GRPO on blank pictures, which should be near chance
    chance: float  # the accuracy of guessing
    pictures: int  # the number of held-out pictures
    run: Path  # the GRPO run's folder
    report: Path  # the HTML report


def run_demo(out: Path | None, seed: int) -> DemoResult:
    """Runs the demo's SFT and GRPO in the folder `out`, and returns the accuracies before and after GRPO.

    Without `out`, the folder is the first of runs/demo, runs/demo-2 and so on that does not exist.
    """
    if out is None:
        out = Path("runs/demo")
        if out.exists():
            folders = (Path(f"runs/demo-{number}") for number in itertools.count(2))
            out = next(folder for folder in folders if not folder.exists())
    elif (out / "grpo").exists() or (out / "sft").exists():
        raise UserError(f"{out} already holds a demo; choose another --out")
    common = [f"run.seed={seed}", "parallel.expert=2"]

    log.info("1 of 2: SFT on random answers, which teaches their format and nothing about the pictures")
    sft = train(with_demo_assets(load_recipe("tiny-sft", [*common, f"run.dir={out / 'sft'}"]), out))

    log.info("2 of 2: GRPO, rewarded for naming the shape's colour")
    # Without replayed routes, rounding now and then sends a token to another expert in the trainer, even in fp32.
    replay = "rollout.replay_routes=true"
    recipe = load_recipe("tiny-grpo", [*common, replay, f"run.dir={out / 'grpo'}", f"model.path={sft / 'hf'}"])
    grpo = Training(with_demo_assets(recipe, out))
    blanks = grpo.open_data(str(write_split(out / "data", "blank", seed)))
    blanked = grpo.run(then=lambda source: source.validate(blanks.first_examples()))["validation/accuracy"]
    metrics = read_metrics(grpo.folder)
    before, after = metrics[0]["validation/accuracy"], metrics[-1]["validation/accuracy"]
    return DemoResult(
        before, after, blanked, 1 / len(COLOURS), len(grpo.held_out), grpo.folder, write_report(grpo.folder)
    )
