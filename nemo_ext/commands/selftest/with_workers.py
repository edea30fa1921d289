"""Self-test checks that start a run's worker processes: two training steps with vLLM, and the network between nodes."""

import os
import re
from pathlib import Path

from nemo_ext.commands.selftest.check import FP8_LIMIT, Check, within
from nemo_ext.commands.train import train
from nemo_ext.config.schema import Recipe
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.run.setup import open_model
from nemo_ext.run.workers import start_workers


def check_vllm(parts: list[str], recipe: Recipe) -> list[Check]:
    """Trains for two steps with vLLM, and returns a check of the sampler-trainer log-prob gap for each step.

    The first step shows that vLLM and the trainer agree. The second follows a large update, so it fails if the weight
    transfer left vLLM with old weights.
    """
    _, first, second = read_metrics(train(recipe))
    limit = 1e-3 if recipe.model.dtype == "float32" else 3e-2
    if recipe.rollout.fp8 or recipe.rollout.fp8_cache:
        limit = FP8_LIMIT
    if not first["train/grad_norm"]:
        return [Check(part, "FAILED", "the weights did not move") for part in parts]
    return [
        within(part, {"log-probs": (step["train/logprob_gap"], limit)})
        for part, step in zip(parts, (first, second), strict=True)
    ]


def check_network(part: str, recipe: Recipe) -> Check:
    """Starts the trainer's ranks, and reports the transport and the bandwidth between them."""
    os.environ["NCCL_DEBUG"] = "INFO"
    recipe, _, layout = open_model(recipe)
    logs = Path(recipe.run.dir) / "logs"
    with start_workers(recipe, layout, logs, trains=False) as workers:
        bandwidth = workers.bandwidth
    text = "".join(path.read_text(errors="replace") for path in logs.glob("trainer-*"))
    transport = "gloo"
    if recipe.cluster.has_gpus:
        transport = "NCCL over " + (
            ", ".join(sorted(set(re.findall(r"Using network (\S+)", text)))) or "an unknown network"
        )
    return Check(part, "passed", f"{transport}, {layout.ranks} ranks, {bandwidth:.1f} GB/s")
