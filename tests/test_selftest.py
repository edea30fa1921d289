import re

import pytest
import torch

from nemo_ext.selftest.check import within
from tests.support.command import nemo_ext


@pytest.mark.slow
def test_present_parts_pass_and_absent_ones_say_so(tmp_path):
    outcomes = dict(
        re.findall(r"^ +(\S.+?)  +(passed|FAILED|absent)  ", nemo_ext("selftest", cwd=tmp_path), re.MULTILINE)
    )
    present = (
        "attention: SDPA",
        "loss: PyTorch",
        "trainer: local layers",
        "collectives",
        "vLLM: agreement",
        "vLLM: refit",
    )
    assert {outcomes.pop(part) for part in present} == {"passed"}
    assert len(outcomes) == 9 and (torch.cuda.is_available() or set(outcomes.values()) == {"absent"})


def test_an_error_that_is_not_a_number_fails():
    assert within("part", {"error": (float("nan"), 1.0)}).outcome == "FAILED"
