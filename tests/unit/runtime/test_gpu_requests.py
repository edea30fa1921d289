"""How a job's script asks Slurm for GPUs. `tests/cluster/test_slurm.py` gives such scripts to a real Slurm."""

import re

import pytest

from nemo_ext.config.cluster import Cluster
from nemo_ext.core.errors import UserError
from nemo_ext.runtime.slurm import job_script, load_site


def site_of(text, folder):
    (folder / "site.yaml").write_text(text)
    return load_site(folder / "site.yaml", {})


@pytest.mark.parametrize(
    ("site", "gpus", "requests"),
    [
        ("", 8, ["--gpus-per-node=8"]),
        ("gpu_type: h100", 8, ["--gpus-per-node=h100:8"]),
        ("{gpu_request: gres, gpu_type: h100}", 4, ["--gres=gpu:h100:4"]),
        ("{gpu_request: gres, sbatch_options: ['--gres=scratch:100']}", 8, ["--gres=gpu:8,scratch:100"]),
        ("sbatch_options: ['--gres=gpu:h100:8']", 8, ["--gres=gpu:h100:8"]),
        ("gpu_request: none", 8, []),
        ("gpu_request: gres", 0, []),
    ],
)
def test_gpus_are_asked_for_once(site, gpus, requests, tmp_path):
    script = job_script(tmp_path, "", Cluster(gpus_per_node=gpus), site_of(site, tmp_path), {})
    assert re.findall(r"^#SBATCH (--g.*)", script, re.M) == requests


@pytest.mark.parametrize("other", ["gpu_request: none", "sbatch_options: ['--gres=gpu:8']"])
def test_a_type_that_would_have_no_effect_is_refused(other, tmp_path):
    with pytest.raises(UserError, match="gpu_type"):
        site_of(f"gpu_type: h100\n{other}", tmp_path)
