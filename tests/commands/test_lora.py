"""A whole run with LoRA."""

import shutil

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from nemo_ext.core.errors import UserError
from nemo_ext.run.checkpoints.export import export_checkpoint
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.models import assert_same_weights, weights_in
from tests.support.without_ray import quick_nemo_ext


def test_a_run_refits_merged_weights_stores_adapters_alone_resumes_and_exports(model_dir, tmp_path):
    base, run = shutil.copytree(model_dir, tmp_path / "base"), tmp_path / "run"
    settings = [
        "train",
        "tiny-lora",
        "model.path=base",
        "run.dir=run",
        "run.steps=4",
        "data.validation=null",
        "train.lr=1e-2",
        "checkpoint.every=2",
        "algorithm.prompts_per_step=3",
        "algorithm.group_size=3",
        "algorithm.kl_coef=0.1",
        "model.keep_tower_output=true",
        "rewards=[nemo_ext.demo.rewards:arbitrary]",
    ]
    quick_nemo_ext(*settings, cwd=tmp_path)
    _, first, *_, last = read_metrics(run)
    assert first["train/kl_penalty"] == 0 and last["train/kl_penalty"] > 1e-3 and last["train/logprob_gap"] < 1e-4
    stored = FileSystemReader(run / "checkpoints/step-000004/tensors").read_metadata().state_dict_metadata
    assert all(".lora_" in key for key in stored if "model." in key) and len(stored) > 100

    export_checkpoint(run, tmp_path / "adapter", adapter=True)
    assert_same_weights(weights_in(tmp_path / "adapter"), weights_in(run / "adapter"))
    expected = weights_in(run / "hf")
    for later in ("hf", "checkpoints/step-000004"):
        shutil.rmtree(run / later)
    assert "step-000002" in quick_nemo_ext(*settings, cwd=tmp_path)
    assert_same_weights(weights_in(run / "hf"), expected)

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"no longer at .* --base"):
        export_checkpoint(run, tmp_path / "merged")
    with pytest.raises(UserError, match="is another model"):
        export_checkpoint(run, tmp_path / "merged", base=str(run / "hf"))
    export_checkpoint(run, tmp_path / "merged", bucket_bytes=50_000, base=str(moved))
    torch.testing.assert_close(weights_in(tmp_path / "merged"), expected, atol=1e-6, rtol=0)
