"""What `benchmarks.waste` counts, for Qwen3.5-35B with LoRA, which uses every kind of kernel that the trainer has."""

from benchmarks.waste import MODELS, counts_of
from tests.support.command import REPOSITORY

UNFUSED_MIXER_BYTES = 37.5e9  # with the convolution and the gated norm in PyTorch
FULLY_TRAINED_LAYER_KERNELS = 366


def test_nothing_compiles_after_start_up_and_no_work_is_wasted(real_files, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "hybrid", (*MODELS["hybrid"][:2], 2))  # one layer of each kind
    counts = counts_of("hybrid", REPOSITORY, real_files, tmp_path, "model.lora.rank=16")
    assert counts["start-up"]["compiled"].keys() >= {"convolution_kernel", "_permute_kernel", "_apply_output_gate"}
    for phase in ("first pack", "later packs"):
        assert counts[phase]["kernels"] and counts[phase]["compiled"] == {} and counts[phase]["sorted_routes"] == 0
    assert 0 < sum(counts["mixer"]["bytes"].values()) < UNFUSED_MIXER_BYTES / 2
    assert 0 < sum(counts["layer"]["kernels"].values()) < 1.5 * FULLY_TRAINED_LAYER_KERNELS
