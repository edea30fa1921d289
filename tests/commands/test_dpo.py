"""A whole DPO run."""

import pytest

from tests.support.resuming import assert_resumes_exactly


@pytest.mark.parametrize("rank", [0, 4])
def test_the_tiny_recipe_resumes_exactly(rank, model_dir, tmp_path):
    settings = [f"model.path={model_dir}", f"model.lora.rank={rank}", "algorithm.dpo_sft_coef=0"]
    settings += ["data.validation=demo:pairs", "validation.max_rows=6"]
    first, *_, last = assert_resumes_exactly("tiny-dpo", *settings, cwd=tmp_path)
    assert first["train/loss"] == pytest.approx(0.693147) and first["train/preference_margin"] == 0
    assert last["train/preference_margin"] != 0 and 0 <= last["validation/preference_accuracy"] <= 1
