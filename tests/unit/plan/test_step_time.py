"""The plan's estimate of time, and the choices of packs, stages and layouts that follow from it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.time_model import PUBLISHED, planned_like_nemo_rl
from nemo_ext.commands.plan import folder_with_config, make_plan
from nemo_ext.config.layout import plan_layout
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.qwen2_vl.positions import mrope_positions
from nemo_ext.packing.planner import Planner
from nemo_ext.plan.pipeline import pipeline_seconds
from nemo_ext.plan.workload import Workload
from tests.support.batches import plain
from tests.support.recipes import LARGE, SMALL


def time_of(name, overrides=""):
    return make_plan(load_recipe(name, overrides.split())).time


@given(st.integers(1, 6), st.integers(1, 3), st.integers(1, 4))
def test_equal_packs_give_the_textbook_bubble(stages, virtual, runs):
    packs = runs * stages
    forward = np.ones((packs, stages * virtual))
    assert pipeline_seconds(forward, 2 * forward, stages) == 3 * (packs * virtual + stages - 1)
    assert pipeline_seconds(forward, None, stages) == packs * virtual + stages - 1


def test_a_slow_stage_holds_up_the_others():
    forward = np.tile([1.0, 5.0, 1.0], (10, 1))
    assert pipeline_seconds(forward, None, 3) == 1 + 10 * 5 + 1


@pytest.mark.parametrize("virtual", [1, 2])
def test_a_pipeline_gets_smaller_packs_and_with_virtual_stages_whole_runs_of_them(virtual):
    """The batch has 19 groups, so that one pack for each group would not be a multiple of the four stages."""
    batch = [plain([group] * 100, [answer + 50] * 200) for group in range(19) for answer in range(4)]
    groups = [index // 4 for index in range(len(batch))]
    [alone] = Planner(mrope_positions, 9000, overhead=50).plan(batch, groups)
    [packs] = Planner(mrope_positions, 9000, stages=4, virtual=virtual, overhead=50).plan(batch, groups)
    assert len(alone) == 2 and len(packs) >= 16 and (virtual == 1 or len(packs) % 4 == 0)
    assert sorted(member for pack in packs for member in pack.members) == list(range(len(batch)))
    assert sum(len(pack.token_ids) for pack in packs) < 1.15 * sum(len(pack.token_ids) for pack in alone)


def test_the_235b_on_256_gpus_idles_for_under_a_quarter_of_its_update():
    assert time_of(LARGE, "cluster.nodes=32").training.bubble < 0.25
    assert time_of(LARGE, "cluster.nodes=32 parallel.virtual_stages=1").training.bubble > 0.25


@pytest.mark.parametrize("case", PUBLISHED)
def test_the_estimate_is_within_one_and_a_half_times_of_a_published_step(case):
    assert 1 / 1.5 < planned_like_nemo_rl(case).seconds / PUBLISHED[case][0] < 1.5


def test_each_setting_moves_the_part_that_it_should():
    base = time_of(SMALL)
    assert base.training.parts["old log-probs"] > 0
    assert time_of(SMALL, "algorithm.old_logprobs=sampler").training.parts["old log-probs"] == 0
    assert time_of(SMALL, "train.recompute=false").training.parts["updates"] < 0.8 * base.training.parts["updates"]
    assert time_of(SMALL, "plan.answer_tokens=1600").phases["generation"] > 1.5 * base.phases["generation"]
    wide, ahead = (time_of(SMALL, f"cluster.nodes=16 rollout.max_staleness={bound}") for bound in (0, 8))
    assert wide.engine_fill < base.engine_fill and ahead.engine_fill > 2 * wide.engine_fill
    assert base.gpu_hours == pytest.approx(60 * base.seconds * 8 / 3600)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Pretrained(folder_with_config(load_recipe(SMALL).model.path, tmp_path_factory.mktemp("small")))


@given(mean=st.integers(1, 2048), spread=st.floats(0, 3))
def test_the_synthetic_answers_have_the_mean_that_was_asked_for(mean, spread, small):
    recipe = load_recipe(SMALL).changed("plan", answer_tokens=mean, answer_spread=spread)
    lengths = Workload.of(recipe, small).answer_lengths(200)
    assert abs(lengths.mean() - mean) < 1 and 1 <= lengths.min() <= lengths.max() <= 2048


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("parallel.pipeline=2", (24, 24)),
        ("parallel.pipeline=2 parallel.stage_layers=balanced", (25, 23)),
        ("parallel.pipeline=2 parallel.virtual_stages=auto", (12, 12, 12, 12)),
        ("parallel.pipeline=2 parallel.virtual_stages=auto parallel.stage_layers=[20,28]", (20, 28)),
        ("parallel.pipeline=2 parallel.virtual_stages=auto train.recompute=false", (24, 24)),
        ("parallel.virtual_stages=auto parallel.stage_layers=balanced", (48,)),
    ],
)
def test_how_layers_are_divided_among_the_stages(overrides, expected, small):
    recipe = load_recipe(SMALL, ["cluster.nodes=2", *overrides.split()])
    assert plan_layout(recipe, small.shape).stage_layers == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.virtual_stages=2", "needs parallel.pipeline above 1"),
        ("train.fuse_router=true", "would ignore the routes"),
        ("train.fp8=true model.layers=local", "train.fp8 needs Transformer Engine"),
        ("train.fp8=true model.lora.rank=4", "do not work with LoRA"),
        (
            "train.recompute=[activation] cluster.gpus_per_node=0 train.optimizer_offload=0 model.layers=auto",
            r"train\.recompute=\[activation\] needs GPUs",
        ),
        ("train.recompute=[norms]", "'attention', 'mlp', 'activation' or 'vision'"),
        ("rollout.fp8=true algorithm.importance_sampling=none", "needs algorithm.importance_sampling"),
        ("rollout.fp8=true rollout.engine=transformers", "needs rollout.engine=vllm"),
        ("parallel.dispatcher=deepep parallel.expert=1", "needs parallel.expert above 1"),
        ("parallel.dispatcher=deepep model.dtype=float32", "need model.dtype=bfloat16"),
    ],
)
def test_a_fast_path_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe(SMALL, overrides.split())
