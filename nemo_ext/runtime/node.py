"""The program that slurm/ray.sub runs on each node of a job. It starts Ray, and on the first node the job's command.

The nodes coordinate through files in the job's log folder, which they all see. The command's exit status is written
there too.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from nemo_ext.core.errors import Suspended
from nemo_ext.system.atomic import write_atomically
from nemo_ext.system.ports import socket_folder
from nemo_ext.system.processes import allow_many_open_files

_JOIN_SECONDS = 600  # how long a node waits for the others to start Ray
_FIXED_PORTS = (
    "node-manager",
    "object-manager",
    "runtime-env-agent",
    "dashboard-agent-listen",
    "dashboard-agent-grpc",
    "metrics-export",
)
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}


class Node:
    """One node of a Slurm job, which runs its part of the job's Ray cluster.

    The node with index 0 is Ray's head, and also runs the job's command. The nodes coordinate through files in
    `shared_folder`.
    """

    def __init__(self, shared_folder: Path, addresses: list[str], index: int) -> None:
        self._shared_folder, self._count, self._index = shared_folder, len(addresses), index
        self._address = _own_address(addresses, index)
        # The ports lie below the ephemeral range, in which another program's outgoing connection could take one first.
        self._first_port = 3000 + int(os.environ["SLURM_JOB_ID"]) % 10 * 500

    def run(self) -> None:
        """Starts Ray on this node, blocks until the job's command has ended, and then kills all child processes."""
        # Slurm sends its stop signals to every process of the job. Children inherit this mask, so Ray survives them.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        allow_many_open_files()
        variables = self._environment()
        os.environ.update(variables)
        if self._index == 0:
            descriptor = os.open(variables["RAY_AUTH_TOKEN_PATH"], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.write(descriptor, secrets.token_hex(32).encode())
            os.close(descriptor)
        else:
            self._wait("the first node", lambda: (self._shared_folder / "ready-0").exists())
        from nemo_ext.runtime.ray_session import keep_ray_logs

        folder = socket_folder("ray-")
        try:
            self._start_ray(folder)
            write_atomically(self._shared_folder / f"ready-{self._index}", f"{self._address}:{self._first_port}")
            if self._index == 0:
                write_atomically(self._shared_folder / "status", str(self._run_command(variables)))
            else:
                self._wait(None, (self._shared_folder / "status").exists)
        finally:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if self._has_failed():
                keep_ray_logs(folder, self._shared_folder / f"ray-{self._index}")
            shutil.rmtree(folder, ignore_errors=True)

    def _has_failed(self) -> bool:
        """Returns whether the job's command failed: it left no status, or one other than success or suspension."""
        status = self._shared_folder / "status"
        return not status.exists() or int(status.read_text()) not in (0, Suspended.exit_status)

    def _environment(self) -> dict[str, str]:
        """Returns the environment variables that Ray and the job's command need on this node."""
        interfaces = psutil.net_if_addrs().items()
        names = (name for name, bound in interfaces if any(each.address == self._address for each in bound))
        return {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self._shared_folder / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(self._count > 1)),  # 0 keeps a single node on loopback
            "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or next(names, "lo"),
            "NEMO_EXT_STOP_FILE": str(self._shared_folder / "stop"),
            "NEMO_EXT_SAVED_FILE": str(self._shared_folder / "saved"),
            "NEMO_EXT_NODE_ADDRESS": self._address,
        }

    def _start_ray(self, folder: str) -> None:
        """Starts Ray's head on the first node, or joins that head on any other. `folder` is Ray's temporary folder."""
        from ray.scripts.scripts import start

        from nemo_ext.compat.ray_patches import known_address, without_api_server
        from nemo_ext.runtime.ray_session import LOGICAL_CPUS, NO_IDLE_WORKERS

        first = self._first_port
        options = [f"--{name}-port={first + number}" for number, name in enumerate(_FIXED_PORTS, start=1)]
        options += [f"--min-worker-port={first + 20}", f"--max-worker-port={first + 499}", f"--num-cpus={LOGICAL_CPUS}"]
        options += [f"--node-ip-address={self._address}", f"--temp-dir={folder}", "--disable-usage-stats"]
        if gpus := os.environ.get("GPUS_PER_NODE"):
            options.append(f"--num-gpus={gpus}")
        if self._index == 0:
            options += [
                "--head",
                f"--port={first}",
                "--include-dashboard=false",
                f"--ray-client-server-port={first + 19}",
            ]
        else:
            options.append(f"--address={(self._shared_folder / 'ready-0').read_text()}")
        # Ray has already read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER in this process. Its agents and workers get 0, because
        # they are told their address and need not look it up.
        os.environ.update(NO_IDLE_WORKERS | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
        with without_api_server(), known_address(self._address):
            start.main(options, standalone_mode=False)

    def _run_command(self, variables: dict[str, str]) -> int:
        """On the first node, waits for all nodes to join, runs the job's command, and returns its exit status.

        Without a command, it keeps the cluster up until the job is told to stop.
        """
        self._wait("the other nodes", lambda: len(list(self._shared_folder.glob("ready-*[0-9]"))) == self._count)
        variables = variables | {"RAY_ADDRESS": f"{self._address}:{self._first_port}"}
        write_atomically(
            self._shared_folder / "environment", "".join(f"{name}={value}\n" for name, value in variables.items())
        )
        if not (command := os.environ.get("COMMAND")):
            self._wait(None, (self._shared_folder / "stop").exists)
            return 0
        with (self._shared_folder.parent / "ray-driver.log").open("a") as log:
            driver = subprocess.Popen(["bash", "-c", command], stdout=log, stderr=log, env=os.environ | variables)
        self._wait(None, lambda: driver.poll() is not None)
        return driver.returncode if driver.returncode >= 0 else 128 - driver.returncode

    def _wait(self, timed_wait_for: str | None, is_done: Callable[[], bool]) -> None:
        """Polls until `is_done` returns True. A stop signal that arrives meanwhile creates the job's `stop` file.

        If `timed_wait_for` describes what is awaited, the wait has a timeout, at which the process exits with an
        error. With None, it has no timeout.
        """
        deadline = time.monotonic() + _JOIN_SECONDS
        while not is_done():
            if signal.sigtimedwait(_STOP_SIGNALS, 0.5):
                (self._shared_folder / "stop").touch()
            if timed_wait_for and time.monotonic() > deadline:
                sys.exit(f"error: {socket.gethostname()} waited {_JOIN_SECONDS} s for {timed_wait_for}")


def _own_address(addresses: list[str], index: int) -> str:
    """Returns this node's IP address on the network through which it reaches the job's next node.

    Looking up the node's own host name would often give the loopback address.
    """
    if len(addresses) == 1:
        return "127.0.0.1"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((addresses[(index + 1) % len(addresses)], 1))  # looks up the route, and sends nothing
        return probe.getsockname()[0]


def main() -> None:
    """Runs this node's part of a Slurm job.

    The command-line arguments are the shared folder through which the nodes coordinate, and then every node's address.
    """
    first_of_step = int(os.environ.get("NEMO_EXT_FIRST_NODE", 0))
    Node(Path(sys.argv[1]), sys.argv[2:], first_of_step + int(os.environ["SLURM_NODEID"])).run()


if __name__ == "__main__":
    main()
