"""Counts the work of vLLM's real scheduler on one engine's share of a step, with and without nemo-ext's additions.

The engine runs on the pretended H100 of `tests/image/h100`, so the counts are real but no token is computed. The times
are this machine's CPU time for an iteration with at least nine tenths of the most sequences that ever decoded.

Usage: .venv-image/bin/python -m benchmarks.scheduling [--slots N...] [--answers N] [--stock] RECIPE [KEY=VALUE...]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from tests.image.h100.machine import h100s
from tests.image.h100.recipes import setup_for
from tests.image.h100.workload import Workload


def describe(counts, slots):
    """Returns one line of a workload's counts and times."""
    decoding, seconds = np.array(counts.decoding), np.array(counts.seconds)
    full = np.flatnonzero(decoding[: len(seconds)] >= 0.9 * decoding.max())
    engine, first_rank = 1e3 * np.median(seconds[full], axis=0)
    return (
        f"prefilled {counts.usage.prefilled_tokens:,} tokens for {counts.distinct_tokens:,} distinct "
        f"({counts.prefill_ratio:.2f}x), {counts.usage.preemptions} preemptions, {len(decoding):,} steps, "
        f"at most {decoding.max()} decoding, full after {counts.steps_to_fill(slots)} steps; "
        f"a step takes the engine {engine:.1f} ms, and routes take its first rank {first_rank:.1f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--slots", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--answers", type=int, help="by default, one engine's share of the recipe's step")
    parser.add_argument("--mean-answer", type=int, default=820, help="in tokens")
    parser.add_argument("--media", default="<image>", help="of each prompt, such as '<image><video>'")
    parser.add_argument("--stock", action="store_true", help="also run vLLM's own scheduler")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, h100s(scratch) as run:
        for slots in options.slots:
            setup = setup_for(Path(scratch), options.recipe, *options.overrides, f"rollout.max_sequences={slots}")
            workload = Workload(options.answers or setup.answers, options.mean_answer, options.media)
            for is_stock in (False, True) if options.stock else (False,):
                (counts,) = run(setup, [workload], as_stock_vllm=is_stock).counts
                name = f"{'stock' if is_stock else 'ours'}, {workload.answers} answers, {slots} slots"
                print(f"{name}: {describe(counts, min(slots, workload.answers))}", flush=True)


if __name__ == "__main__":
    main()
