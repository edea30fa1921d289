"""DPO must beat a control with shuffled pairs, run through `benchmarks.learning`."""

from nemo_ext.config.loading import load_recipe
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.command import nemo_ext


def benchmark(*arguments, cwd):
    return nemo_ext(*arguments, "--seeds", "0", cwd=cwd, python=("-m", "benchmarks.learning"))


def test_dpo_without_an_sft_term_beats_shuffled_pairs_on_held_out_rows_and_the_benchmark_goes_on(tmp_path):
    assert load_recipe("tiny-dpo").algorithm.dpo_sft_coef == 0
    settings = ("dpo+run.steps=40", "dpo+run.steps=40+shuffled")
    first, both = benchmark(settings[0], cwd=tmp_path), benchmark(*settings, cwd=tmp_path)
    assert "sft 80/80" in first and "sft " not in both and both.count("dpo 40/40") == 1
    runs = [tmp_path / "runs/learning/runs" / name / "seed-0" for name in settings]
    learnt, control = (read_metrics(run)[-1]["validation/preference_accuracy"] for run in runs)
    assert learnt > 0.9 and control < 0.7
    assert f"| `{settings[0]}` | {learnt:.3f} |" in both and f"| `{settings[1]}` | {control:.3f} |" in both
