"""LoRA in bf16 at small learning rates: the trainer, the engines, the export and the adapter are one model."""

import shutil

import numpy as np
import peft
import torch

from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.run.checkpoints.export import export_checkpoint
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.batches import mixed_groups
from tests.support.models import recipe_for, table_weights, weights_in
from tests.support.ranks import on_ranks
from tests.support.reference import Reference
from tests.support.refit import whole
from tests.support.without_ray import quick_nemo_ext


def share_of_the_update(merged, base, adapter):
    """The merged weights' change from the base, projected on the update that PEFT works out in fp32."""
    model, reference = Pretrained(base), Reference(base, torch.bfloat16)
    start = {name: tensor.float() for name, tensor in reference.model.state_dict().items()}
    ends = peft.PeftModel.from_pretrained(reference.model.double(), adapter).double().merge_and_unload().state_dict()
    along = length = 0.0
    for name, tensor in merged.items():
        first, last = (model.as_in_table(name, each[model.family.name_in_memory(name)]) for each in (start, ends))
        along += float(((tensor.double() - first) * (last - first)).sum())
        length += float((last - first).square().sum())
    return along / length


def test_after_four_updates_at_1e_5_each_merged_form_holds_the_whole_update(tmp_path):
    write_demo_model(base := tmp_path / "base")
    settings = "model.path=base model.dtype=bfloat16 run.dir=run run.steps=4 data.validation=null train.lr=1e-5 "
    settings += "train.warmup_steps=0 train.decay=constant algorithm.prompts_per_step=3 algorithm.group_size=3 "
    quick_nemo_ext("train", "tiny-lora", *settings.split(), "rewards=[nemo_ext.demo.rewards:arbitrary]", cwd=tmp_path)
    run = tmp_path / "run"
    export_checkpoint(run, tmp_path / "again", bucket_bytes=50_000)
    adapted, exported = Pretrained(run / "adapter"), table_weights(run / "hf")
    files = WeightFiles(adapted)
    loaded = {name: files.read(name, whole(tensor), torch.bfloat16) for name, tensor in exported.items()}

    share = share_of_the_update(exported, base, run / "adapter")
    nearest = {name: files.read(name, whole(tensor)).bfloat16() for name, tensor in table_weights(base).items()}
    print(f"hf/ holds {share:.3f} of the update")
    assert 0.9 < share < 1.1 and read_metrics(run)[-1]["train/logprob_gap"] < 0.02
    assert any(not torch.equal(nearest[name], tensor) for name, tensor in exported.items())
    for other in (table_weights(tmp_path / "again"), loaded):
        # A sum in another order may differ in fp32's last bit, and so very rarely round the other way.
        assert sum(int((other[name] != tensor).sum()) for name, tensor in exported.items()) < 20


def trained_gently(trainer, worker, groups, folder):
    """Returns how the trainer's log-probs have changed, and what a refit would send."""
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    before = np.concatenate(trainer.logprobs(trajectories, trainer.distribution))
    for _ in range(4):
        trainer.train(worker.algorithm.annotate(groups), lr=1e-5)
    for name, export in (("adapter", worker.export_adapter), ("merged", worker.export)):
        (folder / name).mkdir(exist_ok=True)
        export(folder / name)
    sent = {block: torch.empty(block.shape, dtype=torch.bfloat16) for block in worker.held_weights()}
    for block, values in sent.items():
        worker._weight_source.write(block, block, values)
    return np.concatenate(trainer.logprobs(trajectories, trainer.distribution)) - before, sent


def test_a_split_trainer_sends_its_engines_what_it_exports(model, tmp_path):
    layout = ("parallel.tensor=2", "parallel.expert=2")
    recipe = recipe_for(model.folder, "model.dtype=bfloat16", "model.lora.rank=16", *layout)
    change, sent = on_ranks(recipe, trained_gently, mixed_groups(model)[:3], tmp_path)
    shutil.copy(model.folder / "config.json", tmp_path / "merged")
    exported = table_weights(tmp_path / "merged")
    assert change.any() and weights_in(tmp_path / "adapter")
    assert 0.9 < share_of_the_update(exported, model.folder, tmp_path / "adapter") < 1.1
    for block, values in sent.items():
        tensor = model.as_in_table(block.tensor, exported[block.tensor])
        assert torch.equal(values, tensor[block.within(block.whole(block.tensor, tensor.shape))]), block
