"""Counts the tokens that a sequence gains in one decoding iteration with drafts from its siblings, on a real model.

vLLM samples one step's groups of answers. Drafts never change which tokens are sampled, so the answers are then
replayed through the drafter, for several group sizes and numbers of drafts. That needs no speculation in vLLM, which is
slow on a CPU. With `rollout.speculation` set, vLLM drafts too, and on a GPU its tokens a second can be compared with
those of a run without. The default is SmolVLM-256M, describing pictures of circles.

Usage: python -m benchmarks.drafts [--recipe RECIPE] [KEY=VALUE ...]
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from nemo_ext.commands.demo_assets import with_demo_assets
from nemo_ext.config.component_settings import EngineSettings
from nemo_ext.config.loading import load_recipe
from nemo_ext.demo import counting
from nemo_ext.inference.engine import Request, Usage
from nemo_ext.inference.interface import Sampling, Seed
from nemo_ext.inference.speculation.siblings import SiblingDrafter
from nemo_ext.inference.vllm_engine import VllmEngine
from nemo_ext.inference.vllm_options import vllm_environment
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.checkpoints.stored_weights import StoredWeights
from nemo_ext.run.setup import open_data, open_model
from nemo_ext.system.quiet import quiet_libraries


def smolvlm_overrides(folder):
    """Writes rows that ask for descriptions of pictures, and returns the overrides with which SmolVLM answers them."""
    with (folder / "rows.jsonl").open("w") as file:
        for row in counting.rows("counting-train", folder, random.Random(0)):
            print(json.dumps(row | {"problem": "<image>Describe this picture in detail."}), file=file)
    return (
        f"data.train={folder}/rows.jsonl data.validation=null data.max_tokens=256 algorithm.prompts_per_step=6 "
        "algorithm.group_size=8 rollout.max_new_tokens=192 rollout.temperature=1"
    ).split()


def sample_groups(recipe, settings):
    """Samples one step's answers with one vLLM replica. Returns the ids of each prompt and of its answers."""
    model, rollout, size = Pretrained(recipe.model.path), recipe.rollout, recipe.algorithm.group_size
    engine = VllmEngine(settings)
    engine.read_weights(StoredWeights(recipe.model, None))
    engine.commit(0)
    examples = open_data(recipe.data.train, recipe, model).first_examples(recipe.algorithm.prompts_per_step)
    sampling = Sampling(rollout.max_new_tokens, model.stop_ids, model.banned_ids, rollout.temperature)
    requests = [
        Request(group * size + index, example.tokens, sampling, Seed(Seed.of(group).value, index), group=group)
        for group, example in enumerate(examples)
        for index in range(size)
    ]
    answers, usage, new, start = {}, Usage(), requests, time.perf_counter()
    while len(answers) < len(requests):
        progress, new = engine.advance(new), []
        usage.add(progress.usage)
        answers |= {output.request: output.completion.token_ids.tolist() for output in progress.outputs}
    print(
        f"vLLM with speculation={rollout.speculation}: {len(answers)} answers of {usage.tokens / len(answers):.0f} "
        f"tokens, {usage.tokens / usage.sequence_iterations:.3f} tokens an iteration, "
        f"{usage.tokens / (time.perf_counter() - start):.1f} tokens a second",
        flush=True,
    )
    return [
        (example.tokens.token_ids.tolist(), [answers[group * size + index] for index in range(size)])
        for group, example in enumerate(examples)
    ]


def replay(groups, vocab, drafts, size):
    """Returns the tokens that a sequence gains in a mean iteration, if all of the answers are decoded together.

    Each answer gets `drafts` drafts an iteration, from the `size` answers of its part of the group.
    """
    sequences, starts, parts = [], [], []
    for number, (prompt, answers) in enumerate(groups):
        sequences += [torch.tensor(prompt + answer) for answer in answers]
        starts += [len(prompt)] * len(answers)
        parts += [number * len(answers) + index // size for index in range(len(answers))]
    token_ids = torch.nn.functional.pad(torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True), (0, drafts))
    ends, starts, parts = torch.tensor(list(map(len, sequences))), torch.tensor(starts), torch.tensor(parts)
    drafter = SiblingDrafter(vocab, token_ids.numel(), drafts, torch.device("cpu"))
    lengths, iterations = starts + 1, len(sequences)  # the prefill samples the first token
    while len(rows := (lengths < ends).nonzero()[:, 0]):
        last_tokens, drafted = drafter.last_tokens(token_ids, rows, lengths[rows]), rows.new_empty(len(rows), drafts)
        drafter.record(last_tokens, parts[rows], rows)
        drafter.draft(last_tokens, parts[rows], drafted)
        is_right = drafted == token_ids[rows[:, None], lengths[rows, None] + torch.arange(drafts)]
        lengths[rows] += 1 + is_right.cumprod(1).sum(1)
        iterations += len(rows)
    return int((ends - starts).sum()) / iterations


def main():
    """Samples the recipe's answers, and prints a table of what drafts from siblings gain on them."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", help="a recipe for RL, whose model, rows and sampling are used")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        own = [] if arguments.recipe else smolvlm_overrides(Path(scratch))
        overrides = [*own, "rollout.engine=vllm", *arguments.overrides]
        recipe = load_recipe(arguments.recipe or "smolvlm-256m-grpo-fashion", overrides)
        recipe, model, layout = open_model(with_demo_assets(recipe, Path(scratch)))
        # Without a trainer beside it, the engine never sleeps.
        settings = EngineSettings.of(recipe.changed("rollout", placement="separate"), layout)
        os.environ.update(vllm_environment(settings, "127.0.0.1"))  # which only a new process takes up
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quiet_libraries) as process:
            groups = process.submit(sample_groups, recipe, settings).result()
    counts, whole = sorted({1, 2, 3, 5, recipe.rollout.draft_tokens}), recipe.algorithm.group_size
    print("Tokens an iteration, replayed:\n\n| Answers that draft from each other |", end="")
    print("".join(f" {count} drafts |" for count in counts) + "\n|---|" + "---|" * len(counts))
    for size in sorted({1, min(4, whole), whole}):
        print(f"| {size} |" + "".join(f" {replay(groups, model.shape.vocab, count, size):.3f} |" for count in counts))


if __name__ == "__main__":
    quiet_libraries()
    main()
