"""Times a refit, the transfer of weights from the trainer's ranks to vLLM, for a model with 128 experts per layer.

The difference between two model depths gives the time per layer. Two expert widths then show how much of that time
depends on the number of bytes. The rest is Python's overhead.

Usage: python -m benchmarks.refit [KEY=VALUE...]
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from nemo_ext.config.loading import load_recipe
from nemo_ext.demo.model import write_demo_model
from nemo_ext.inference.engine import Engine
from nemo_ext.run.setup import open_model
from nemo_ext.run.workers import start_workers
from nemo_ext.runtime.handles import results
from nemo_ext.system.quiet import quiet_libraries
from nemo_ext.trainer.rank import Rank

DEPTHS, WIDTHS, ROUNDS = (4, 12), (32, 96), 9


def measure(layers, width, overrides, folder):
    """Times refits of a model with the given number of layers and expert width.

    Returns the median seconds of a refit, the largest ratio of the bytes that an engine rank received to the bytes that
    it holds, and the most bytes that an engine rank holds.
    """
    sizes = {"num_experts": 128, "moe_intermediate_size": width, "num_hidden_layers": layers}
    write_demo_model(folder / "model", text_config=sizes)
    settings = f"model.path={folder / 'model'} rollout.engine=vllm rollout.placement=separate model.dtype=bfloat16"
    recipe, _, layout = open_model(load_recipe("tiny-grpo", [*settings.split(), *overrides]))
    with start_workers(recipe, layout, folder / "logs", trains=False) as workers:
        engine, seconds = workers.replicas[0].engine, []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            receiving = engine.submit(Engine.receive_weights, False)
            received, *_ = results([receiving, *workers.trainer.ranks.submit(Rank.refit, False)])
            seconds.append(time.perf_counter() - start)
        (needed_blocks,) = results([engine.submit(Engine.needed_weights)])
    own = [recipe.model.dtype_bytes * sum(needed.block.elements for needed in shard) for shard in needed_blocks]
    return median(seconds[1:]), max(got / held for got, held in zip(received, own, strict=True)), max(own)


def milliseconds_for_a_layer(width, overrides):
    """Returns the milliseconds that one more layer adds to a refit, for experts of the given width."""
    times = []
    for layers in DEPTHS:
        with tempfile.TemporaryDirectory() as scratch:
            seconds, ratio, size = measure(layers, width, overrides, Path(scratch))
        times.append(1000 * seconds)
        print(f"{layers} layers, width {width}: {times[-1]:.0f} ms; a rank gets {ratio:.3f} of its {size / 1e6:.1f} MB")
    return (times[1] - times[0]) / (DEPTHS[1] - DEPTHS[0])


if __name__ == "__main__":
    quiet_libraries()
    narrow, wide = (milliseconds_for_a_layer(width, sys.argv[1:]) for width in WIDTHS)
    python = narrow - (wide - narrow) * WIDTHS[0] / (WIDTHS[1] - WIDTHS[0])
    print(f"A layer takes {narrow:.1f} and {wide:.1f} ms on both sides together, so {python:.1f} ms at a width of 0")
