"""`nemo-ext selftest` on a GPU."""

import pytest

from nemo_ext.commands.selftest import run


@pytest.mark.gpu
@pytest.mark.needs("transformer-engine")
@pytest.mark.parametrize("part", ["fusions", "FP8"])
def test_the_fast_paths_pass_on_a_gpu(part):
    assert {check.outcome for check in run.run_checks(only=part)} == {"passed"}
