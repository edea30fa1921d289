"""A teacher's columns and terms against plain transformers, and whole runs."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_ext.algorithms.distillation import top_k_kl
from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.kernels.logprobs import SoftmaxSettings
from nemo_ext.models.kernels.top_tokens import picked_logprobs
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.run.setup import open_data, open_model
from nemo_ext.trainer.teacher import TeacherRanks
from tests.support.batches import mixed_groups, noise, write_rows
from tests.support.command import nemo_ext
from tests.support.models import recipe_for, roughen
from tests.support.ranks import on_ranks, summed_gradients
from tests.support.reference import Reference, relative_errors
from tests.support.resuming import SHORT, SMALL, assert_resumes_exactly

TEMPERATURE, WEIGHT = 0.7, 0.5


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family, and with a larger table of embeddings."""
    folder = tmp_path_factory.mktemp("teacher")
    write_demo_model(folder, seed=3, family="qwen3_vl", text_config={"num_hidden_layers": 5, "vocab_size": 640})
    roughen(folder, seed=4)
    return Pretrained(folder)


def teachers_columns(trainer, worker, groups, banned_ids):
    (items,) = trainer.algorithm.annotate(groups)
    TeacherRanks(trainer.ranks, worker.settings, worker.layout, worker.pretrained).annotate(items, banned_ids)
    assert not any(parameter.untyped_storage().nbytes() for parameter in worker.stage.parameters())
    return [{name: values for name, values in item.columns.items() if "teacher" in name} for item in items]


def loss_and_gradients(trainer, worker, groups, columns):
    (items,) = trainer.algorithm.annotate(groups)
    for item, taught in zip(items, columns, strict=True):
        item.columns |= taught
    shares = trainer.micro_batches(items)[worker.layout.data_rank(worker.rank)]
    reports = trainer.ranks.call(type(worker).backward, shares, trainer.distribution)
    kl = sum(each.token_sums.get("teacher_kl", 0) for each in reports) / sum(each.targets for each in reports)
    return sum(report.loss for report in reports), kl, summed_gradients(worker)


def by_transformers(model, teacher, groups, top_k, with_rewards):
    student, wise = Reference(model.folder), Reference(teacher.folder)
    tokens, total, kl = sum(each.target_count for group in groups for each in group.trajectories), 0, 0

    def distribution(reference, trajectory):
        logits = (
            reference.logits(trajectory)[np.flatnonzero(trajectory.is_target) - 1, : model.shape.vocab] / TEMPERATURE
        )
        return logits.index_fill(1, torch.tensor(model.banned_ids), -torch.inf).log_softmax(1)

    for group in groups:
        advantages = (np.array(group.rewards) - np.mean(group.rewards)) / np.std(group.rewards, ddof=1) * with_rewards
        for trajectory, advantage in zip(group.trajectories, advantages, strict=True):
            ours, theirs = distribution(student, trajectory), distribution(wise, trajectory).detach()
            ids = torch.tensor(trajectory.token_ids[trajectory.is_target])[:, None]
            sampled, gap = ours.gather(1, ids), (ours - theirs).gather(1, ids).detach()
            ratio = (sampled - sampled.detach()).exp()
            if top_k:
                top = theirs.topk(top_k).indices
                p, q = (
                    torch.cat([x.exp().gather(1, top), x.exp().scatter(1, top, 0).sum(1, True)], 1)
                    for x in (theirs, ours)
                )
                loss = -(advantage * ratio).sum() + WEIGHT * (p * (p / q).log()).sum()
            else:
                loss = -((advantage - WEIGHT * gap) * ratio).sum()
            (loss / tokens).backward()
            total, kl = total + loss.item() / tokens, kl + gap.sum().item() / tokens
    return total, kl, student.gradients()


@pytest.mark.parametrize(
    ("name", "top_k", "layout", "teachers_layout"),
    [
        ("distill", 0, "", "parallel.pipeline=2"),
        ("grpo", 7, "parallel.tensor=2 parallel.context=2", "parallel.tensor=2 parallel.context=2"),
        pytest.param("grpo", 0, "parallel.context=2", "", marks=pytest.mark.slow),
        pytest.param("distill", 7, "parallel.pipeline=2 parallel.expert=2", "", marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_gradients_match_transformers(name, top_k, layout, teachers_layout, model, teacher):
    common = f"teacher.path={teacher.folder} teacher.top_k={top_k} teacher.weight={WEIGHT} algorithm.name={name} "
    common += f"rollout.temperature={TEMPERATURE} train.micro_batch_tokens=300 "
    groups = mixed_groups(model)
    teaching = recipe_for(teacher.folder, *(common + teachers_layout).split())
    routed = [
        replace(
            group,
            trajectories=[replace(each, routes=np.zeros((len(each) - 1, 4, 2), int)) for each in group.trajectories],
        )
        for group in groups
    ]
    columns = on_ranks(teaching, teachers_columns, routed, model.banned_ids)
    loss, kl, gradients = on_ranks(
        recipe_for(model.folder, *(common + layout).split()), loss_and_gradients, groups, columns
    )
    expected = by_transformers(model, teacher, groups, top_k, with_rewards=name == "grpo")
    print(abs(loss - expected[0]), abs(kl - expected[1]), max(relative_errors(gradients, expected[2]).values()))
    assert (loss, kl) == pytest.approx(expected[:2], abs=1e-4) and abs(kl) > 1e-2
    assert max(relative_errors(gradients, expected[2]).values()) < 1e-4


@pytest.mark.parametrize("confidence", [1.5, 3])
def test_in_bf16_the_top_k_gradient_holds_for_a_student_that_is_surer_than_its_teacher(confidence):
    torch.manual_seed(0)
    hidden, weight = torch.randn(16, 64).bfloat16(), (0.5 * confidence * torch.randn(2000, 64)).bfloat16()
    theirs, ids = ((hidden.float() @ weight.float().T) / confidence).log_softmax(1).topk(32)

    def gradient(dtype):
        given = hidden.detach().to(dtype).requires_grad_()
        ours = picked_logprobs(given, weight.to(dtype), ids, SoftmaxSettings(1.0, torch.tensor([], dtype=torch.long)))
        top_k_kl({"teacher_top_logprobs": theirs, "top_logprobs": ours}).sum().backward()
        return given.grad.float()

    def plain(dtype):
        given = hidden.detach().to(dtype).requires_grad_()
        ours = (given @ weight.to(dtype).T).double().log_softmax(1)
        rest = ours.scatter(1, ids, -torch.inf).logsumexp(1)
        (-(theirs.exp() * ours.gather(1, ids)).sum() - ((1 - theirs.exp().sum(1)) * rest).sum()).backward()
        return given.grad.float()

    exact = plain(torch.float64)
    assert (gradient(torch.float32) - exact).norm() < 1e-4 * exact.norm()
    assert (gradient(torch.bfloat16) - exact).norm() < 2 * (plain(torch.bfloat16) - exact).norm()


def test_a_term_by_token_is_not_averaged_away_by_gspo():
    with pytest.raises(UserError, match="gspo_token"):
        load_recipe("tiny-distill", ["algorithm.name=gspo", "teacher.top_k=0", "rewards=[exact_match]"])


def test_a_run_starts_at_a_kl_of_zero_from_its_own_model_and_resumes_exactly(model_dir, tmp_path):
    settings = f"model.path={model_dir} teacher.path={model_dir} teacher.top_k=4 algorithm.name=grpo"
    arbitrary = "rewards=[nemo_ext.demo.rewards:arbitrary]"
    first, *_, last = assert_resumes_exactly(
        "tiny-distill", *settings.split(), arbitrary, cwd=tmp_path, command=nemo_ext
    )
    assert (
        first["train/teacher_kl"] == 0 and abs(first["train/teacher_top_k_kl"]) < 1e-6 < last["train/teacher_top_k_kl"]
    )


@pytest.mark.slow
def test_a_teacher_in_its_own_layout_serves_a_run_that_is_ahead_and_has_no_answers(model_dir, teacher, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"problem": f"Say {number}."} for number in range(20)])
    settings = f"model.path={model_dir} teacher.path={teacher.folder} teacher.parallel.tensor=2 rewards=[] "
    settings += f"data.train={rows} rollout.max_staleness=2 rollout.placement=separate rollout.replay_routes=true"
    output = nemo_ext("train", "tiny-distill", *SHORT.split(), *SMALL.split(), *settings.split(), cwd=tmp_path)
    last = read_metrics(tmp_path / "run")[-1]
    assert "Teacher: TP2" in output and last["train/staleness_max"] > 0 and last["train/grad_norm"] > 0


@pytest.mark.slow
def test_a_student_learns_the_demos_task_with_no_reward(tmp_path):
    nemo_ext("train", "tiny-distill", "run.dir=run", "rewards=[]", "data.validation=null", cwd=tmp_path)
    accuracies = []
    for weights in ("run/assets/warm-up/hf", "run/hf"):
        output = nemo_ext("eval", "tiny-grpo", f"model.path={weights}", "run.dir=eval", "--json", cwd=tmp_path)
        accuracies.append(json.JSONDecoder().raw_decode(output, output.index("{"))[0]["accuracy"])
    print(accuracies)
    assert accuracies[0] < 0.3 and accuracies[1] > 0.9


def test_another_vocabulary_or_image_grid_is_refused_by_name(model, teacher, tmp_path):
    def opened(folder, *settings):
        return open_model(recipe_for(model.folder, f"teacher.path={folder}", *settings))[0]

    write_demo_model(tmp_path / "wordy", tokens=["<extra>"])
    with pytest.raises(UserError, match=r"another vocabulary .* such as '<extra>'"):
        opened(tmp_path / "wordy")
    write_demo_model(tmp_path / "older", family="qwen2_5_vl")
    with pytest.raises(UserError, match=r"another image grid .* 56 x 28 pixels, against .* 64 x 32"):
        opened(tmp_path / "older")
    with pytest.raises(UserError, match=r"for the teacher, .*teacher\.parallel\.expert"):
        opened(teacher.folder, "teacher.parallel.expert=2")
    with pytest.raises(UserError, match=r"teacher\.top_k=5000 is above"):
        opened(teacher.folder, "teacher.top_k=5000")

    write_demo_model(tmp_path / "blind", family="qwen3")
    noise(64, 64).save(tmp_path / "a.png")
    rows = [{"problem": "Words alone."}, {"problem": "<image>", "image": "a.png"}]
    dataset = open_data(str(write_rows(tmp_path / "rows.jsonl", rows)), opened(tmp_path / "blind"), model)
    dataset.usable(0)
    with pytest.raises(UserError, match="row 2: the row has images, and the teacher takes none"):
        dataset.usable(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.name=distill", "need teacher.path"),
        ("teacher.top_k=4", "need teacher.path"),
        ("teacher.path=a algorithm.name=sft", "samples none"),
        ("teacher.path=a teacher.weight=0 algorithm.name=distill", "learns nothing"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_recipe("tiny-grpo", settings.split())


def test_the_plan_counts_the_teacher():
    plan = make_plan(load_recipe("qwen3-vl-30b-a3b-distill-geo3k"))
    assert plan.estimate.fits and plan.time.training.parts["teacher"] > 1
    assert plan.estimate.stages[0]["teach"]["teacher"] == pytest.approx(2 * 235.7e9 / 32, rel=0.15)
    assert plan.estimate.host["teacher"] > 2 * 235.7e9 / 4
    less_split = ["teacher.parallel.pipeline=1", "teacher.parallel.expert=2", "teacher.parallel.tensor=2"]
    verdict = make_plan(load_recipe("qwen3-vl-30b-a3b-distill-geo3k", less_split)).verdict()
    assert "to teach" in verdict and "split it further in teacher.parallel" in verdict
