"""Runs a real Slurm cluster on this machine: a controller and two nodes, each in its own network namespace."""

import os
import re
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ADDRESSES = {"ctl": "10.77.0.1", "n1": "10.77.0.11", "n2": "10.77.0.12"}
_CONFIG = """ClusterName=test
SlurmctldHost={host}({ctl})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/ctl.pid
SlurmdPidFile={root}/%n.pid
SlurmctldLogFile={root}/ctl.log
SlurmdLogFile={root}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
{tasks}
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
ReturnToService=2
KillWait={kill_wait}
GresTypes=gpu
NodeName=n1 NodeAddr={n1} Port=6821 CPUs=1 RealMemory=1000 Gres=gpu:h100:8
NodeName=n2 NodeAddr={n2} Port=6822 CPUs=1 RealMemory=1000
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=n1,n2 Default=YES State=UP GraceTime=120
PartitionName=urgent Nodes=n1,n2 State=UP PriorityTier=2
"""


def require_slurm():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2")


class Slurm:
    def __init__(self, root, enroot):
        self.root, self._prefix = root, f"nx{secrets.token_hex(3)}"
        self.environment = {"SLURM_CONF": str(root / "slurm.conf")}
        self._enroot = enroot
        if enroot:
            self.environment["PATH"] = f"{enroot.bin}:{os.environ['PATH']}"

    def inside(self, place):
        return ["nsenter", f"--net=/run/netns/{self._prefix}-{place}"]  # `ip netns exec` would hide /sys/fs/cgroup

    def run(self, *command, place="ctl", **options):
        environment = os.environ | self.environment | options.pop("env", {})
        return subprocess.check_output([*self.inside(place), *map(str, command)], env=environment, text=True, **options)

    def pids(self, place):
        return [int(pid) for pid in subprocess.check_output(["ip", "netns", "pids", f"{self._prefix}-{place}"]).split()]

    def lookups_without_a_route(self, place):
        """Returns how often processes on the host `place` have tried to reach an IPv4 address outside the cluster."""
        names, values = self.run("cat", "/proc/self/net/snmp", place=place).splitlines()[:2]
        return int(values.split()[names.split().index("OutNoRoutes")])

    def job(self, job):
        return dict(field.partition("=")[::2] for field in self.run("scontrol", "show", "job", job).split())

    def wait(self, condition, seconds=900):
        deadline = time.monotonic() + seconds
        while not condition():
            logs = (path for path in self.root.rglob("*") if path.suffix in (".log", ".out"))
            assert time.monotonic() < deadline, "\n".join(f"{path}:\n{path.read_text()[-900:]}" for path in logs)
            time.sleep(0.3)

    def finished(self, job):
        self.wait(lambda: self.job(job)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
        return self.job(job)

    def restart_now(self, job):
        """Makes a requeued job start now, instead of after the two minutes for which Slurm would hold it.

        It first waits two seconds, since a node refuses a job during the second in which that job ended there.
        """
        time.sleep(2)
        self.run("scontrol", "update", f"job={job}", "StartTime=now")

    def start(self):
        for place in ADDRESSES:
            subprocess.run(["ip", "netns", "add", f"{self._prefix}-{place}"], check=True)
        steps = [("ctl", "link add net type bridge")]
        for node in ("n1", "n2"):
            steps.append(("ctl", f"link add {node} type veth peer name net netns {self._prefix}-{node}"))
            steps.append(("ctl", f"link set {node} master net up"))
        for place, address in ADDRESSES.items():
            steps += [(place, step) for step in (f"addr add {address}/24 dev net", "link set net up", "link set lo up")]
            # Lookups of names then fail at home, and are not counted as lacking a route.
            resolvers = re.findall(r"^nameserver\s+(?!127)([\d.]+)$", Path("/etc/resolv.conf").read_text(), re.M)
            steps += [(place, f"addr replace {resolver}/32 dev lo") for resolver in resolvers]
        for place, step in steps:
            self.run("ip", *step.split(), place=place)

        root = self.root
        kill_wait = 600 if self._enroot else 30  # removing a real image takes a slow disk minutes
        tasks = f"TaskProlog={root}/prolog"
        if self._enroot:  # the prolog would run inside the container, which does not see it
            (root / "plugstack.conf").write_text(f"required {self._enroot.plugin} runtime_path={root}/pyxis\n")
            tasks = f"PlugStackConfig={root}/plugstack.conf"
        host = os.uname().nodename.partition(".")[0]
        (root / "slurm.conf").write_text(
            _CONFIG.format(root=root, host=host, tasks=tasks, kill_wait=kill_wait, **ADDRESSES)
        )
        # The first node has eight GPUs, for which Slurm needs only files, and the second has no GRES.
        for number in range(8):
            (root / f"gpu{number}").symlink_to("/dev/null")
        (root / "gres.conf").write_text(f"NodeName=n1 Name=gpu Type=h100 File={root}/gpu[0-7] Flags=no_gpu_env\n")
        # The second node's temporary folder is too long for a Unix socket.
        folders = {"n1": root / "t", "n2": root / ("long" * 25)}
        cases = "".join(f"{node}) echo export TMPDIR={folder};; " for node, folder in folders.items())
        (root / "prolog").write_text(f"#!/bin/sh\ncase $SLURMD_NODENAME in {cases}esac\n")
        (root / "key").write_bytes(secrets.token_bytes(64))
        for path in (root / "prolog", root / "key"):
            path.chmod(0o700)
        for folder in (*folders.values(), root / "state", root / "spool-n1", root / "spool-n2"):
            folder.mkdir()
        files = (f"--{name}-file={root}/munge.{name}" for name in ("pid", "log", "seed"))
        quiet = {"stderr": subprocess.DEVNULL}
        self.run("munged", "--force", f"--key-file={root}/key", f"--socket={root}/munge.socket", *files, **quiet)
        self.run("slurmctld", **quiet)
        for node in ("n1", "n2"):
            self.run("slurmd", "-N", node, place=node, **quiet)
        self.wait(lambda: self.run("sinfo", "-h", "-o", "%D %T").strip() == "2 idle", 60)

    def stop(self):
        for place in ADDRESSES:
            with suppress(subprocess.CalledProcessError):
                for pid in self.pids(place):  # all that run in our namespaces were started by us
                    with suppress(psutil.NoSuchProcess):
                        psutil.Process(pid).kill()
                subprocess.run(["ip", "netns", "delete", f"{self._prefix}-{place}"], check=True)


@contextmanager
def running_slurm(enroot=None):
    """Starts a two-node Slurm cluster for the `with` block, and yields it. Skips the test if Slurm cannot run here.

    Given an `Enroot` installation, the cluster also loads the pyxis plugin, so that jobs can run in containers.
    """
    require_slurm()
    slurm = Slurm(Path(tempfile.mkdtemp(prefix="", dir="/var/tmp")), enroot)
    try:
        slurm.start()
        yield slurm
    finally:
        slurm.stop()
        shutil.rmtree(slurm.root)
