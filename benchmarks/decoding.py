"""Counts vLLM's decode iterations per trained token, in synchronous RL and with a staleness bound of 4.

A tiny random model with several stop tokens gives answers whose lengths have a long tail. The engine and the trainer
alternate on the same machine.

Usage: python -m benchmarks.decoding
"""

import json
import tempfile
from pathlib import Path
from statistics import fmean

from nemo_ext.commands.train import train
from nemo_ext.config.loading import load_recipe
from nemo_ext.demo.model import write_demo_model
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.system.quiet import quiet_libraries

ANSWERS, STEPS = 32, 12


def iterations_per_token(folder, staleness):
    """Trains with the given staleness bound, prints a summary, and returns the decode iterations per trained token."""
    overrides = (
        f"model.path={folder / 'model'} data.train={folder / 'rows.jsonl'} data.validation=null run.steps={STEPS} "
        f"run.dir={folder / str(staleness)} algorithm.prompts_per_step=8 algorithm.group_size={ANSWERS // 8} "
        f"rollout.engine=vllm rollout.max_sequences={ANSWERS} rollout.max_new_tokens=512 data.max_tokens=64 "
        f"rollout.lead={'full' if staleness else 'auto'} "
        f"rollout.max_staleness={staleness} rewards=[nemo_ext.demo.rewards:arbitrary] checkpoint.every=0 train.lr=1e-5"
    )
    lines = read_metrics(train(load_recipe("tiny-grpo", overrides.split())))[1:]
    iterations = sum(line["performance/decode_iterations"] for line in lines)
    tokens = ANSWERS * sum(line["train/answer_tokens"] for line in lines)
    print(
        f"Bound {staleness}: {iterations} iterations for {tokens:.0f} trained tokens, in answers of "
        f"{tokens / ANSWERS / STEPS:.0f}; mean staleness {fmean(line['train/staleness'] for line in lines):.2f}; "
        f"engine fill {fmean(line['performance/engine_fill'] for line in lines):.2f}"
    )
    return iterations / tokens


def main():
    """Trains a tiny model at staleness bounds 0 and 4, and prints the ratio of their decode iterations."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_demo_model(folder / "model")
        (folder / "model/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(100, 104))}))
        (folder / "rows.jsonl").write_text("".join(f'{{"problem": "Say {index}."}}\n' for index in range(200)))
        synchronous, asynchronous = (iterations_per_token(folder, staleness) for staleness in (0, 4))
    print(f"{synchronous / asynchronous:.2f} times fewer iterations for each trained token")


if __name__ == "__main__":
    quiet_libraries()
    main()
