"""Parameters for the tests that `make gpu-check` runs."""

import pytest

ON_A_GPU = [pytest.mark.gpu_check, pytest.mark.gpu]


def on_one_gpu(*values):
    """A case for one bare GPU, and the same on the CPU to rehearse it. The last value holds the recipe's overrides."""
    *others, overrides = values
    return [
        pytest.param(*others, overrides, marks=pytest.mark.gpu_check),
        pytest.param(*others, f"{overrides} cluster.gpus_per_node=1".strip(), marks=ON_A_GPU),
    ]
