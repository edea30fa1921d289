"""The multi-token prediction head on real trainer ranks: its gradient, its checkpoints, and that it harms no policy."""

import shutil
from dataclasses import replace
from functools import cache
from operator import attrgetter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.buckets import plan_buckets
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.checkpoints.export import export_checkpoint
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.system.files import read_json
from tests.support.batches import answered, mixed_groups, plain
from tests.support.models import assert_same_weights, recipe_for, roughen, weights_in
from tests.support.mtp import ReferenceHead
from tests.support.parity import TEMPERATURE
from tests.support.ranks import on_ranks, whole_tensors
from tests.support.reference import relative_errors
from tests.support.without_ray import quick_nemo_ext

CLIP = 0.01  # far below both norms, so that any share of the head's in the policy's clipping would show


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    """Gives a function that returns a tiny model of a family, groups of answers, and the reference's results."""

    @cache
    def case(family):
        folder = tmp_path_factory.mktemp(family)
        write_demo_model(folder, family=family)
        roughen(folder)
        model, head = Pretrained(folder), ReferenceHead(folder)
        groups = [mixed_groups(model)[index] for index in (0, 2, 3)]
        # A prompt of one token has a target that the head cannot predict. One answer ends in the head's own guess.
        start = answered(plain([40], []), [50, 51, 52])
        guess = int(head.logits(start)[-1, :200].argmax())
        groups.append(TrajectoryGroup("short", [answered(start, [guess]), answered(plain([40], []), [60])], [1, 0]))
        trajectories = [each for group in groups for each in group.trajectories]
        return model, groups, head.cross_entropy(trajectories, TEMPERATURE, model.banned_ids)

    return case


def head_tensors(worker, value_of=torch.Tensor.detach):
    from nemo_ext.trainer.shards import gather_buckets

    buckets = plan_buckets(worker.pretrained.mtp_shapes, torch.float32, 2**40)
    ((bucket, data),) = gather_buckets(worker.mtp_head.param_slices(value_of), buckets, worker.device)
    return {chunk.name: rows.cpu().clone() for chunk, rows in bucket.views(data)}


def head_gradients(worker):
    (head,) = worker.mtp_trainer.optimizer.wrapped
    for buffer in (*head.buffers, *head.expert_parallel_buffers):
        group = buffer.data_parallel_group
        for bucket in buffer.buckets:  # each rank has only its own part of the sum
            parts = list(bucket.grad_data.chunk(group.size()))
            dist.all_gather(parts, parts[group.rank()].clone(), group=group)
    return head_tensors(worker, attrgetter("main_grad"))


def rebuild(worker, trains_mtp):
    worker.settings, worker.mtp_trainer = replace(worker.settings, trains_mtp=trains_mtp), None
    worker.build()


def train_with_and_without_the_head(trainer, worker, groups, folder):
    def step():
        return trainer.train(worker.algorithm.annotate(groups), 1e-3)

    def policy():
        return whole_tensors(worker, adapters=worker.adapters and worker.adapters.table)

    found = {"first": step(), "gradients": head_gradients(worker)}
    worker.start_saving(folder, in_background=False)
    found |= {"second": step(), "policy": policy(), "head": head_tensors(worker)}
    rebuild(worker, trains_mtp=True)
    worker.load(folder)
    found |= {"resumed": step(), "resumed head": head_tensors(worker)}
    rebuild(worker, trains_mtp=False)
    return found | {"plain first": step(), "plain second": step(), "plain policy": policy()}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_5_moe", "parallel.tensor=2 parallel.context=2 parallel.expert=2"),
        ("qwen3_5_moe", "parallel.pipeline=2 parallel.expert=2 train.overlap_grad_reduce=true train.recompute=true"),
        ("qwen3_5", "parallel.pipeline=2 model.lora.rank=2"),  # its embeddings are tied
    ],
)
def test_the_head_has_the_references_gradient_resumes_exactly_and_leaves_the_policy_alone(
    family, layout, case_of, tmp_path
):
    model, groups, (loss, accuracy, gradients) = case_of(family)
    settings = (f"rollout.temperature={TEMPERATURE}", "train.micro_batch_tokens=150", f"train.max_grad_norm={CLIP}")
    # The recipe's checks would ask for vLLM, and so for bf16.
    recipe = recipe_for(model.folder, *settings, *layout.split()).changed("rollout", speculation="mtp")
    found = on_ranks(recipe, train_with_and_without_the_head, groups, tmp_path)

    first, norm = found["first"], float(torch.cat([each.flatten() for each in gradients.values()]).norm())
    assert accuracy > 0 and min(norm, first["train/grad_norm"]) > 2 * CLIP
    reported = [first[f"train/mtp_{name}"] for name in ("loss", "accuracy", "grad_norm")]
    assert reported == pytest.approx([loss, accuracy, norm], rel=1e-4)
    unclipped = {name: each * norm / CLIP for name, each in found["gradients"].items()}
    assert unclipped.keys() == gradients.keys() and max(relative_errors(unclipped, gradients).values()) < 1e-4
    assert found["second"]["train/mtp_loss"] < loss

    assert found["resumed"]["train/mtp_loss"] == found["second"]["train/mtp_loss"]
    assert_same_weights(found["resumed head"], found["head"])

    assert_same_weights(found["policy"], found["plain policy"])
    for step in ("first", "second"):
        expected = {name: value for name, value in found[f"plain {step}"].items() if name != "performance/mfu"}
        assert found[step].items() > expected.items()


def head_in(folder):
    assert read_json(folder / "config.json")["text_config"]["mtp_num_hidden_layers"] == 1
    return {name: tensor for name, tensor in weights_in(folder).items() if name.startswith("mtp.")}


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_exports_keep_the_head_as_training_it_is_turned_on_and_off(lora_rank, hybrid, tmp_path):
    folder, run = shutil.copytree(hybrid.folder, tmp_path / "model"), tmp_path / "run"
    start = head_in(folder)

    def train(steps, speculation):
        """Continues the run up to `steps`, and returns the head that it and its newest checkpoint both export."""
        settings = (
            f"model.path={folder} run.dir=run run.steps={steps} model.lora.rank={lora_rank} data.validation=null "
        )
        settings += f"algorithm.prompts_per_step=2 checkpoint.every=1 rollout.speculation={speculation} "
        quick_nemo_ext("train", "tiny-sft", *settings.split(), "train.mtp_lr=1e-3", cwd=tmp_path)
        export_checkpoint(run, tmp_path / f"export-{steps}")
        assert_same_weights(weights_in(tmp_path / f"export-{steps}"), weights_in(run / "hf"))
        return run / "hf"

    if not lora_rank:  # the first checkpoint has no head, like those of earlier releases
        save_file(
            {name: each for name, each in weights_in(folder).items() if name not in start}, folder / "model.safetensors"
        )
        assert read_json(train(1, "none") / "config.json")["text_config"]["mtp_num_hidden_layers"] == 0
        shutil.copy(hybrid.folder / "model.safetensors", folder)
    assert_same_weights(head_in(train(2, "none")), start)
    trained = head_in(train(3, "mtp"))
    assert "train/mtp_loss" in read_metrics(run)[-1]
    moved = np.array([float((trained[name] - tensor).abs().max()) for name, tensor in start.items()])
    assert moved.max() == pytest.approx(1e-3, rel=0.02) and (moved > 0).all()  # AdamW's first step
    assert_same_weights(head_in(train(4, "none")), trained)
