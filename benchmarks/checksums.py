"""What checksums add to a save of about 2 GB: python -m benchmarks.checksums"""

import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from nemo_ext.config.loading import load_recipe
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.checkpoints import store
from nemo_ext.run.checkpoints.integrity import whole_state
from nemo_ext.run.checkpoints.keeper import Keeper
from nemo_ext.run.in_process import trainer_in_this_process
from nemo_ext.trainer.megatron_rank import MegatronRank

_ROUNDS = 7


def timed(function, seconds):
    """The function, adding the time of each call to the last of `seconds`."""

    def wrapper(*args):
        start = time.perf_counter()
        result = function(*args)
        seconds[-1] += time.perf_counter() - start
        return result

    return wrapper


def main():
    """The time inside the hashing is taken directly, since two saves differ by more than that."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_demo_model(folder / "model", text_config={"num_experts": 64, "moe_intermediate_size": 1408})
        recipe = load_recipe("tiny-sft", [f"model.path={folder / 'model'}", "checkpoint.keep_last=1"])
        trainer = trainer_in_this_process(recipe, Pretrained(folder / "model"))
        keeper, saves, hashing = Keeper(folder, recipe.checkpoint, recipe.model, {}, trainer), [], []
        with (
            mock.patch.object(MegatronRank, "hash_written", timed(MegatronRank.hash_written, hashing)),
            mock.patch.object(store, "write_checksums", timed(store.write_checksums, hashing)),
        ):
            for step in range(1, _ROUNDS + 1):
                saves.append(0.0)
                hashing.append(0.0)
                timed(keeper.save, saves)(step, {}, None)
                keeper.finish()
        (checkpoint,), verifying = store.list_checkpoints(folder), [0.0]
        timed(whole_state, verifying)(checkpoint)
        size = sum(path.stat().st_size for path in checkpoint.rglob("*"))
    added = [part / (whole - part) for part, whole in zip(hashing, saves, strict=True)]
    save, hashes, share = map(statistics.median, (saves, hashing, added))
    print(f"{size / 1e9:.2f} GB: a save takes {save:.2f} s, {hashes:.2f} s of it hashing")
    print(f"That adds {share:.1%} ({min(added):.1%} to {max(added):.1%}); verifying takes {verifying[0]:.2f} s")


if __name__ == "__main__":
    main()
