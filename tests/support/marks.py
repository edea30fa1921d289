"""Pytest marks and parameters for the tests that `make gpu-check` runs."""

import pytest

ON_A_GPU = [pytest.mark.gpu_check, pytest.mark.gpu]


def on_one_gpu(*values):
    """Returns two pytest parameter sets for `make gpu-check`: one that runs on the CPU, and the same case on one GPU.

    The last of `values` is a string of recipe overrides, to which the GPU case adds `cluster.gpus_per_node=1`.
    """
    *others, overrides = values
    return [
        pytest.param(*others, overrides, marks=pytest.mark.gpu_check),
        pytest.param(*others, f"{overrides} cluster.gpus_per_node=1".strip(), marks=ON_A_GPU),
    ]
