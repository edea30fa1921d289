"""Times saving a checkpoint of about 2 GB, and offloading the trainer's weights and optimizer state to host memory.

Usage: python -m benchmarks.saving
"""

import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.common import spread
from nemo_ext.commands.selftest.one_rank import trainer_in_this_process
from nemo_ext.config.loading import load_recipe
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.checkpoints import store
from nemo_ext.run.checkpoints.integrity import verified_state
from nemo_ext.run.checkpoints.manager import CheckpointManager
from nemo_ext.trainer import offloading, tensor_store
from nemo_ext.trainer.rank import Rank

ROUNDS = 6


def timed(function, seconds):
    """Wraps `function` so that the duration of each call is added to the last element of the list `seconds`."""

    def wrapper(*args):
        start = time.perf_counter()
        result = function(*args)
        seconds[-1] += time.perf_counter() - start
        return result

    return wrapper


def save(folder, recipe, trainer):
    """Saves several checkpoints, and prints how long training stalls and how long writing, hashing and verifying take.

    Hashing is timed directly, since it takes less time than the variation between two saves.
    """
    manager = CheckpointManager(folder, recipe.checkpoint, recipe.model, {}, trainer)
    stalls, writes, hashing = [], [], []
    with mock.patch.object(tensor_store, "hash_files", timed(tensor_store.hash_files, hashing)):
        for step in range(1, ROUNDS + 1):
            for seconds in (stalls, writes, hashing):
                seconds.append(0.0)
            timed(manager.begin, stalls)(trainer, step)
            timed(manager.complete, stalls)(step, {}, None)
            timed(manager.wait, writes)()
            manager.finish()
    (checkpoint,), verifying = store.list_checkpoints(folder), [0.0]
    timed(verified_state, verifying)(checkpoint)
    size = sum(path.stat().st_size for path in checkpoint.rglob("*"))
    shares = [100 * stall / write for stall, write in zip(stalls, writes, strict=True)]
    print(f"{size / 1e9:.2f} GB: writing takes {spread(writes)} s, {spread(hashing)} s of it hashing")
    print(f"Training stalls for {spread(stalls[1:])} s, which is {spread(shares[1:])}% of that")
    print(f"The first save makes its buffer, and stalls for {stalls[0]:.2f} s; verifying takes {verifying[0]:.2f} s")


def offload(trainer):
    """Offloads the optimizer state and weights three times, and prints each time, allocation and page fault count."""
    with mock.patch.object(offloading, "host_bytes", wraps=offloading.host_bytes) as allocating:
        for number in range(1, 4):
            allocating.reset_mock()
            faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
            trainer.ranks.call(Rank.offload_optimizer)
            trainer.ranks.call(Rank.offload_weights)
            seconds, faults = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
            size = sum(call.args[0] for call in allocating.call_args_list)
            print(f"Offload {number}: {seconds:.2f} s, {size / 1e9:.2f} GB allocated, {faults:,} page faults")
            trainer.ranks.call(Rank.restore_to_gpu)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_demo_model(folder / "model", text_config={"num_experts": 64, "moe_intermediate_size": 1408})
        recipe = load_recipe("tiny-sft", [f"model.path={folder / 'model'}", "checkpoint.keep_last=1"])
        trainer = trainer_in_this_process(recipe, Pretrained(folder / "model"))
        save(folder, recipe, trainer)
        offload(trainer)
