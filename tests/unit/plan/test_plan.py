"""The plan of each shipped recipe, and the built-in model dimensions."""

import json
import shutil

import pytest

from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.released import RELEASED
from tests.support.recipes import CLUSTER_RECIPES

PARAMETERS = {
    "qwen3-vl-235b": 235_670_022_896,
    "qwen3-vl-30b": 31_070_754_032,
    "qwen3-vl-8b": 8_767_123_696,
    "qwen2.5-vl-7b": 8_292_166_656,
    "qwen2-vl-2b": 2_208_985_600,
    "qwen3-30b": 30_532_122_624,
    "qwen3.5-0.8b": 852_985_920,
    "qwen3.5-35b": 35_107_181_936,
    "qwen3.5-122b": 122_562_817_776,
    "qwen3.5-397b": 396_802_360_816,
}


@pytest.mark.parametrize("name", CLUSTER_RECIPES)
def test_every_cluster_recipe_plans_offline_and_fits(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    estimate = make_plan(load_recipe(name)).estimate
    assert estimate.fits and estimate.peak < 80e9
    assert estimate.parameters == next(count for size, count in PARAMETERS.items() if name.startswith(size))


def test_the_built_in_dimensions_are_the_released_configs(real_files, tmp_path):
    configs = {"30B-A3B": "30B-A3B-Instruct/config.json", "235B-A22B": "other_configs/235B-A22B-Instruct.config.json"}
    for size, path in configs.items():
        shutil.copyfile(real_files / "qwen3_vl" / path, tmp_path / "config.json")
        expected = Pretrained(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(RELEASED[f"Qwen/Qwen3-VL-{size}-Instruct"]))
        built_in = Pretrained(tmp_path)
        assert built_in.tensor_shapes == expected.tensor_shapes
        assert built_in.shape == expected.shape  # some dimensions, such as the experts per token, size no tensor


def test_a_plan_says_when_its_dimensions_were_never_checked():
    for name, is_checked in (("qwen2.5-vl-7b-grpo-geo3k", False), ("qwen3-vl-8b-grpo-geo3k", True)):
        assert any("unverified" in note for note in make_plan(load_recipe(name)).notes) != is_checked
