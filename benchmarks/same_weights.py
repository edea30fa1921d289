"""Checks that this checkout and another one train to exactly the same weights, bit for bit.

Run it after a change that should not alter the numbers. Each case is trained in both checkouts, with this Python
environment. The exit status is 1 if any case differs.

Usage: python -m benchmarks.same_weights CHECKOUT [CASE...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image

from nemo_ext.demo.model import write_demo_model

COMMON = (
    "model.path=model data.train=rows.jsonl data.validation=rows.jsonl rewards=[nemo_ext.demo.rewards:arbitrary] "
    "run.steps=4 validation.every=2 checkpoint.every=2 algorithm.prompts_per_step=4 algorithm.group_size=4 "
    "rollout.max_new_tokens=12 train.lr=1e-3 train.warmup_steps=0 monitor.tensorboard=false"
)
# With importance sampling, the weights depend on the last bit of the sampler's log-probs too.
CASES = {
    "grpo": "tiny-grpo algorithm.importance_sampling=token algorithm.mini_batches=2 algorithm.kl_coef=0.01 "
    "rollout.replay_routes=true rollout.replicas=2 rollout.max_sequences=4",
    "dapo": "tiny-gspo algorithm.dynamic_sampling=2 algorithm.importance_sampling=sequence rewards=[rare.py:rare]",
    "spo": "tiny-spo algorithm.spo_first_samples=2 algorithm.kl_coef=0.1 algorithm.importance_sampling=token",
    "overlap": "tiny-overlap rollout.replay_routes=true",
    "vllm": "tiny-grpo rollout.engine=vllm algorithm.importance_sampling=token",
    "environment": "tiny-grpo tools.environment=rare.py:Echo tools.max_turns=2 rollout.max_new_tokens=200",
    "tools": "tiny-grpo tools.use=[zoom] tools.max_turns=2 data.max_tokens=2000",
    "lora": "tiny-lora algorithm.kl_coef=0.01",
    "parallel": "tiny-grpo parallel.tensor=2 parallel.pipeline=2 parallel.expert=2",
    "sft": "tiny-sft algorithm.mini_batches=2",
    "dpo": "tiny-dpo data.train=pairs.jsonl data.validation=pairs.jsonl",
    "distill": "tiny-distill teacher.path=teacher",
}
USER_CODE = """
import zlib

def rare(response):
    return float(zlib.crc32(response.encode()) % 8 == 0)

class Echo:
    def reset(self, row, images):
        self.picture = images[0]

    def step(self, text):
        return [text[:3], self.picture.rotate(90)], 0, False
"""


def write_inputs(folder):
    """Writes the models, datasets, images and user code that the training cases need to `folder`."""
    write_demo_model(folder / "model")
    write_demo_model(folder / "teacher", seed=1)
    pairs = (f'{{"prompt": "What is {index}?", "chosen": "This.", "rejected": "That one."}}\n' for index in range(10))
    (folder / "pairs.jsonl").write_text("".join(pairs))
    (folder / "rare.py").write_text(USER_CODE)
    random = np.random.default_rng(0)
    with (folder / "rows.jsonl").open("w") as rows:
        for index in range(10):
            PIL.Image.fromarray(random.integers(0, 256, (64, 96, 3), np.uint8)).save(folder / f"{index}.png")
            print(f'{{"problem": "What is {index}?", "answer": "This.", "images": ["{index}.png"]}}', file=rows)


def trained_weights(checkout, folder, case, run):
    """Trains one of `CASES` with the code in `checkout`, and returns the bytes of each exported safetensors file.

    The run folder is `folder / run`. If training fails, the script exits with its output.
    """
    recipe, *overrides = CASES[case].split()
    command = [sys.executable, "-m", "nemo_ext", "train", recipe, *COMMON.split(), *overrides, f"run.dir={run}"]
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
    done = subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return [path.read_bytes() for path in sorted((folder / run / "hf").glob("*.safetensors"))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments = parser.parse_args()
    differing = []
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        for case in arguments.cases:
            ours = trained_weights(Path(__file__).parents[1], Path(scratch), case, f"{case}-ours")
            theirs = trained_weights(arguments.checkout, Path(scratch), case, f"{case}-theirs")
            if not ours or ours != theirs:
                differing.append(case)
            print(f"{case}: {'DIFFERENT' if case in differing else 'the same, bit for bit'}", flush=True)
    sys.exit(bool(differing))
