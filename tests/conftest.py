import importlib.util
import os
from pathlib import Path

import pytest
import torch

from nemo_ext.config.requirements import installed_version
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.tiny import write_tiny_model
from tests.support.models import roughen

# Tests run many processes on few cores, where threads that spin while they wait starve the rest.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", HF_HUB_OFFLINE="1")
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - or the other tests starve Ray's workers
torch.set_num_threads(1)  # this process has read that variable already
if importlib.util.find_spec("hypothesis"):  # `make gpu-check` does without
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
    settings.load_profile("seeded")


_LONGEST = "faults learning slurm pyxis commands docs distillation parity vllm_runs families vllm_engine".split()
_LONGEST += "checkpoints lora losses layers".split()


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the two workers end together."""
    order = {f"test_{name}.py": place for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        needed = mark.args[0] if mark.args else 1
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} GPU(s)")
    for mark in item.iter_markers("needs"):
        if installed_version(mark.args[0]) is None:
            pytest.skip(f"needs {mark.args[0]}")


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_demo_model(folder)
    roughen(folder)
    return folder


@pytest.fixture(scope="session")
def model(model_dir):
    return Pretrained(model_dir)


@pytest.fixture(scope="session")
def real_files():
    """Third-party files that the repository does not carry; docs/development.md lists them."""
    folder = Path(os.environ.get("NEMO_EXT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs third-party files: set NEMO_EXT_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def qwen_dir(real_files):
    return real_files / "qwen3_vl" / "30B-A3B-Instruct"


@pytest.fixture(scope="session")
def tiny_qwen_dir(qwen_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-qwen")
    write_tiny_model(folder, like=qwen_dir)
    return folder
