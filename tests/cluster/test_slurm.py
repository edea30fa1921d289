"""Submission, on real Slurm where this machine can run one."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest

from nemo_ext.config.cluster import Cluster
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.runtime.slurm import Site, job_script, load_site, with_mounts_for
from tests.support.command import REPOSITORY, nemo_ext
from tests.support.episodes import make_it_say
from tests.support.slurm import running_slurm

AWKWARD = "it's a $(touch pwned) `run` 100%"
SHELLCHECK = Path(sys.executable).with_name("shellcheck")
ENVIRONMENT = """
import os

class Turning:
    def reset(self, row, images):
        self._picture = images[0]

    def step(self, text):
        return [f"Turned on {os.environ['SLURMD_NODENAME']}", self._picture.rotate(90)], 0, False
"""


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as slurm:
        slurm.environment["PYTHONPATH"] = str(REPOSITORY)
        yield slurm


def logs_open_on(slurm, node):
    names = set()
    for pid in slurm.pids(node):
        with suppress(OSError):
            names.add(Path(os.readlink(f"/proc/{pid}/fd/1")).name)
    return names


def test_a_two_node_job_saves_on_a_signal_requeues_and_finishes(slurm, model_dir):
    run = slurm.root / AWKWARD
    unroutable = [slurm.lookups_without_a_route(node) for node in ("n1", "n2")]
    settings = (
        f"model.path={model_dir} cluster.nodes=2 parallel.expert=2 run.steps=20 checkpoint.every=100 "
        "algorithm.prompts_per_step=4 algorithm.group_size=2 data.validation=null "
        "rewards=[nemo_ext.demo.rewards:arbitrary]"
    ).split()
    command = [sys.executable, "-m", "nemo_ext", "submit", "tiny-grpo", *settings, f"run.dir={run}"]
    output = slurm.run(
        *command, f"data.system_prompt={AWKWARD}", "--time", "60", cwd=slurm.root, env={"NCCL_DEBUG": "WARN"}
    )
    job = re.search(r"job (\d+)", output)[1]
    log = run / f"{job}-logs" / "ray-driver.log"
    slurm.wait(lambda: (log.exists() and "grpo 2/" in log.read_text()) or slurm.job(job)["JobState"] == "FAILED")

    assert "trainer-rank-0.log" in logs_open_on(slurm, "n1") and "trainer-rank-1.log" in logs_open_on(slurm, "n2"), (
        log.read_text()
    )
    assert (log.parent / "attempt-0" / "token").stat().st_mode & 0o777 == 0o600
    head = (log.parent / "attempt-0" / "ready-0").read_text()
    assert int(head.partition(":")[2]) < 9000
    slurm.run("scancel", "--signal=TERM", job)  # as pre-emption does: to every process of the step
    slurm.wait(lambda: slurm.job(job)["JobState"] in ("PENDING", "FAILED", "COMPLETED"))
    slurm.restart_now(job)

    finished = slurm.finished(job)
    assert (finished["JobState"], finished["Restarts"]) == ("COMPLETED", "1"), log.read_text()
    assert re.search(r"after saving step (\d+).*Resuming from .*step-0+\1", log.read_text(), re.S)
    assert [line["step"] for line in read_metrics(run)] == list(range(21))
    assert AWKWARD in (run / "recipe.yaml").read_text() and not (slurm.root / "pwned").exists()
    assert (log.parent / "attempt-0" / "saved").exists() and not list(log.parent.glob("*/ray-[01]"))
    assert [slurm.lookups_without_a_route(node) for node in ("n1", "n2")] == unroutable  # nobody sought the internet
    assert (run / f"slurm-{job}.out").exists() and (run / "hf" / "config.json").exists()
    assert not [psutil.Process(pid).name() for pid in slurm.pids("n2") if "ray" in psutil.Process(pid).name()]


def test_a_vllm_replica_spans_both_nodes_and_outlives_the_signal_of_a_pre_emption(slurm):
    write_demo_model(slurm.root / "wide", text_config={"moe_intermediate_size": 192})  # for slices of 32
    settings = (
        "model.path=wide run.dir=spanning run.steps=999 cluster.nodes=2 cluster.cpu_ranks=2 data.validation=null "
        "rollout.engine=vllm rollout.tensor=2 algorithm.prompts_per_step=4 algorithm.group_size=2 "
        "train.lr=1e-2 rewards=[nemo_ext.demo.rewards:arbitrary] faults.restarts=0 faults.engine_restarts=0"
    )
    output = slurm.run(sys.executable, "-m", "nemo_ext", "submit", "tiny-grpo", *settings.split(), cwd=slurm.root)
    job, run = re.search(r"job (\d+)", output)[1], slurm.root / "spanning"
    log = run / f"{job}-logs" / "ray-driver.log"
    slurm.wait(lambda: (log.exists() and "grpo 2/" in log.read_text()) or slurm.job(job)["JobState"] == "FAILED")
    slurm.run("scancel", "--signal=TERM", job)
    slurm.wait(lambda: slurm.job(job)["JobState"] in ("PENDING", "FAILED"))
    slurm.run("scancel", job)
    assert "after saving step" in log.read_text(), [path.read_text()[-1500:] for path in run.glob("**/*.log")]
    assert (run / "logs" / "engine-0-node-1.log").exists()
    assert max(line["train/token_mult_prob_error"] for line in read_metrics(run)[1:]) < 1.001


def test_a_spread_environments_pictures_reach_engines_and_ranks_on_both_nodes(slurm):
    write_demo_model(slurm.root / "talking")
    model = Pretrained(slurm.root / "talking")
    make_it_say(model, {model.chat.tokenizer.encode("\n")[0]: [50, 51], 50: [model.chat.end_of_turn_id]})
    (slurm.root / "turning.py").write_text(ENVIRONMENT)
    settings = (
        "model.path=talking run.dir=spread run.steps=3 cluster.nodes=2 cluster.cpu_ranks=2 data.validation=null "
        "tools.environment=turning.py:Turning tools.spread=true tools.workers=2 tools.max_turns=2 "
        "tools.max_turn_tokens=4 rollout.max_new_tokens=90 rollout.replicas=2 algorithm.prompts_per_step=4 "
        "algorithm.group_size=4 rewards=[nemo_ext.demo.rewards:arbitrary] rollout.save=true faults.restarts=0"
    )
    output = slurm.run(sys.executable, "-m", "nemo_ext", "submit", "tiny-grpo", *settings.split(), cwd=slurm.root)
    job, run = re.search(r"job (\d+)", output)[1], slurm.root / "spread"
    assert slurm.finished(job)["JobState"] == "COMPLETED", (run / f"{job}-logs" / "ray-driver.log").read_text()

    groups = [json.loads(line) for path in run.glob("rollouts/step-*") for line in path.read_text().splitlines()]
    with_a_new_picture = [each for group in groups for each in group["trajectories"] if len(each["images"]) == 2]
    observed = [model.chat.tokenizer.decode(each["token_ids"]) for each in with_a_new_picture]
    assert {re.search(r"Turned on (n\d)", text)[1] for text in observed} == {"n1", "n2"}
    assert max(line["train/token_mult_prob_error"] for line in read_metrics(run)[1:]) < 1.001


def test_nemo_rls_variables_work_the_token_is_required_and_the_status_is_the_commands(slurm):
    connect = f"{sys.executable} -c \"import ray; ray.init(_node_ip_address='$NEMO_EXT_NODE_ADDRESS')\""
    command = f"{sys.executable} -m nemo_ext selftest --nodes 2 --only network; "
    command += "echo open files $(ulimit -Sn) of $(ulimit -Hn); "
    command += f"RAY_AUTH_TOKEN=wrong timeout 20 {connect} || exit 7"
    variables = {"COMMAND": command, "BASE_LOG_DIR": str(slurm.root / "base"), "NEMO_EXT_PYTHON": sys.executable}
    sbatch = ("prlimit", "--nofile=1024:", "sbatch", "--parsable", "--nodes=2", REPOSITORY / "slurm" / "ray.sub")
    job = slurm.run(*sbatch, env=variables, cwd=slurm.root).strip()
    exit_code = slurm.finished(job)["ExitCode"]
    log = (slurm.root / "base" / f"{job}-logs" / "ray-driver.log").read_text()
    assert exit_code == "7:0" and re.search(r"network between nodes +passed +gloo, 2 ranks", log), log
    assert "token" in log.lower() and re.search(r"open files (\d+) of \1\n", log)
    attempt = slurm.root / "base" / f"{job}-logs" / "attempt-0"
    assert all((attempt / f"ray-{node}" / "raylet.out").exists() for node in range(2))  # kept, since it failed


@pytest.mark.parametrize("has_saved", [True, False])
def test_a_job_that_runs_out_of_time_is_requeued_if_it_saved_a_checkpoint(has_saved, slurm):
    command = ('touch "$NEMO_EXT_SAVED_FILE"; ' if has_saved else "") + "touch started-$SLURM_JOB_ID; sleep 600"
    variables = {"COMMAND": command, "NEMO_EXT_PYTHON": sys.executable}
    sbatch = ("sbatch", "--parsable", "--time=60", REPOSITORY / "slurm" / "ray.sub")
    job = slurm.run(*sbatch, env=variables, cwd=slurm.root).strip()
    slurm.wait((slurm.root / f"started-{job}").exists)
    slurm.run("scontrol", "update", f"job={job}", "EndTime=now+1")
    slurm.wait(lambda: slurm.job(job)["JobState"] not in ("RUNNING", "COMPLETING"))
    state = slurm.job(job)["JobState"]
    slurm.run("scancel", job)
    assert state == ("PENDING" if has_saved else "TIMEOUT"), (slurm.root / f"slurm-{job}.out").read_text()


def test_an_empty_command_leaves_the_cluster_up_with_an_attach_script(slurm):
    job = slurm.run(
        "sbatch",
        "--parsable",
        REPOSITORY / "slurm" / "ray.sub",
        env={"NEMO_EXT_PYTHON": sys.executable},
        cwd=slurm.root,
    ).strip()
    slurm.wait((slurm.root / f"{job}-logs" / "attempt-0" / "environment").exists)
    count = slurm.run(
        slurm.root / f"{job}-attach.sh", sys.executable, "-c", "import ray; ray.init(); print(len(ray.nodes()))"
    )
    slurm.run("scancel", job)
    assert count.strip() == "1" and slurm.finished(job)["JobState"] == "CANCELLED"


@pytest.mark.parametrize(
    ("node", "site", "is_accepted"),
    [
        ("n1", {"gpu_request": "gres"}, True),
        ("n1", {"gpu_request": "gres", "gpu_type": "h100"}, True),
        ("n1", {"gpu_request": "gres", "gpu_type": "a100"}, False),
        ("n1", {"sbatch_options": ["--gres=gpu:h100:8"]}, True),
        ("n2", {}, False),
        ("n2", {"gpu_request": "gres"}, False),
        ("n2", {"gpu_request": "none"}, True),
    ],
)
def test_gpus_are_asked_for_as_the_site_says_on_nodes_with_and_without_gres(node, site, is_accepted, slurm):
    script = job_script(slurm.root, "", Cluster(gpus_per_node=8), Site(**site), {})
    assert "export GPUS_PER_NODE=8\n" in script
    with nullcontext() if is_accepted else pytest.raises(subprocess.CalledProcessError):
        slurm.run("sbatch", "--test-only", f"--nodelist={node}", input=script)


def test_scripts_pass_shellcheck(tmp_path):
    (tmp_path / "job.sh").write_text(job_script(tmp_path / AWKWARD, AWKWARD, Cluster(), Site(), {}))
    scripts = [*REPOSITORY.glob("[sc]*/*.sh"), REPOSITORY / "slurm" / "ray.sub", REPOSITORY / ".ci" / "run"]
    assert len(scripts) >= 5
    subprocess.run([SHELLCHECK, "--external-sources", *scripts], check=True, cwd=REPOSITORY)
    subprocess.run(
        [SHELLCHECK, "--exclude=SC2016,SC2089,SC2090", tmp_path / "job.sh"], check=True
    )  # quoting on purpose


def recorded(tmp_path, programs, command, **variables):
    """Runs a script with stand-ins for programs that are not here, and returns the arguments of the last call."""
    (tmp_path / "bin").mkdir(exist_ok=True)
    for name, body in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body or f'printf %s\\\\0 "$@" > {tmp_path}/arguments'}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    subprocess.run(command, env=os.environ | variables | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}, cwd=tmp_path)
    return (tmp_path / "arguments").read_text().split("\0")[:-1]


def test_a_dry_run_prints_a_script_that_calls_pyxis_by_its_documented_flags(tmp_path):
    (tmp_path / "site.yaml").write_text("account: lab\ntime: 4:00:00\npartition: old\ncontainer: my image.sqsh\n")
    (tmp_path / "my image.sqsh").touch()
    recipe = ("qwen3-vl-30b-a3b-grpo-geo3k-2n", f"data.system_prompt={AWKWARD}")
    script = nemo_ext("submit", *recipe, "--site", "site.yaml", "--partition", "h100", "--dry-run", cwd=tmp_path)
    for line in ("--nodes=2", "--gpus-per-node=8", "--account=lab", "--partition=h100", "--time=4:00:00"):
        assert f"#SBATCH {line}\n" in script
    assert not (tmp_path / "runs").exists()

    programs = {"srun": None, "scontrol": "echo NodeAddr=a", "squeue": "echo RUNNING None"}
    arguments = recorded(tmp_path, programs, ["bash", "-c", script], SLURM_JOB_ID="5", SLURM_JOB_NODELIST="a")
    assert load_recipe(str(tmp_path / "runs" / recipe[0] / "job-5.yaml")) == load_recipe(recipe[0], recipe[1:])
    flags = dict(each.partition("=")[::2] for each in arguments if "container" in each.partition("=")[0])
    assert flags.keys() == {
        *(f"--container-{name}" for name in ("image", "writable", "mounts", "workdir", "env")),
        "--no-container-mount-home",
    }
    assert flags["--container-image"] == str(tmp_path / "my image.sqsh")
    assert f"{tmp_path}:{tmp_path}" in flags["--container-mounts"].split(",")


def test_the_enroot_scripts_use_its_documented_arguments(tmp_path):
    folder, programs = REPOSITORY / "containers", {"enroot": None, "docker": "true"}
    assert recorded(tmp_path, programs, [folder / "make-sqsh.sh", "a b.sqsh"]) == [
        "import",
        "--output",
        "a b.sqsh",
        "dockerd://nemo-ext:local",
    ]
    (tmp_path / "a b.sqsh").touch()
    arguments = recorded(
        tmp_path,
        programs,
        [folder / "run.sh", "a b.sqsh", "train", AWKWARD],
        HF_HOME=str(tmp_path / "hub"),
        NCCL_DEBUG="INFO",
    )
    options = arguments[: arguments.index("--")]
    assert {each for each in options if each.startswith("-")} == {
        "--rw",
        "--mount",
        "--env",
    } and "NCCL_DEBUG" in options
    assert (
        arguments[0] == "start"
        and arguments[len(options) + 1] == str(tmp_path / "a b.sqsh")
        and arguments[-2:] == ["train", AWKWARD]
    )


def test_bad_site_settings_and_mounts_are_refused(tmp_path):
    with pytest.raises(UserError, match="account="):
        load_site(None, {"account": "lab\n#SBATCH --uid=0"})
    with pytest.raises(UserError, match="does not exist"):
        with_mounts_for(f"{tmp_path}/gone:/data", [])
    assert (
        with_mounts_for(f"{tmp_path}:{tmp_path}", [tmp_path / "inside", Path("/opt")])
        == f"{tmp_path}:{tmp_path},/opt:/opt"
    )
