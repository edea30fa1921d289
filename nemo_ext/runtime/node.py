"""What slurm/ray.sub runs once on each node: it starts Ray there, and on the first node the job's command.

The nodes meet through files in the job's log folder. The command's exit status is left there too.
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

_JOIN_SECONDS = 600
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
    """One machine of a job. The first leads."""

    def __init__(self, meeting: Path, addresses: list[str], index: int) -> None:
        self._meeting, self._count, self._index = meeting, len(addresses), index
        self._address = _own_address(addresses, index)
        # Below any ephemeral range, where another program's outgoing connection could take one first.
        self._first_port = 3000 + int(os.environ["SLURM_JOB_ID"]) % 10 * 500

    def run(self) -> None:
        """Blocks until the job's command has ended, and then kills all that this node started."""
        # Slurm signals every process of the job. Our children inherit the mask, so Ray outlives the warning.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        allow_many_open_files()
        variables = self._environment()
        os.environ.update(variables)
        if self._index == 0:
            descriptor = os.open(variables["RAY_AUTH_TOKEN_PATH"], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.write(descriptor, secrets.token_hex(32).encode())
            os.close(descriptor)
        else:
            self._wait("the first node", lambda: (self._meeting / "ready-0").exists())
        from nemo_ext.runtime.ray_session import keep_ray_logs

        folder = socket_folder("ray-")
        try:
            self._start_ray(folder)
            write_atomically(self._meeting / f"ready-{self._index}", f"{self._address}:{self._first_port}")
            if self._index == 0:
                write_atomically(self._meeting / "status", str(self._lead(variables)))
            else:
                self._wait(None, (self._meeting / "status").exists)
        finally:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if self._has_failed():
                keep_ray_logs(folder, self._meeting / f"ray-{self._index}")
            shutil.rmtree(folder, ignore_errors=True)

    def _has_failed(self) -> bool:
        status = self._meeting / "status"
        return not status.exists() or int(status.read_text()) not in (0, Suspended.exit_status)

    def _environment(self) -> dict[str, str]:
        interfaces = psutil.net_if_addrs().items()
        names = (name for name, bound in interfaces if any(each.address == self._address for each in bound))
        return {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self._meeting / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(self._count > 1)),  # 0 keeps a lone node on loopback
            "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or next(names, "lo"),
            "NEMO_EXT_STOP_FILE": str(self._meeting / "stop"),
            "NEMO_EXT_SAVED_FILE": str(self._meeting / "saved"),
            "NEMO_EXT_NODE_ADDRESS": self._address,
        }

    def _start_ray(self, folder: str) -> None:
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
            options.append(f"--address={(self._meeting / 'ready-0').read_text()}")
        # Ray has read the last here already. Its agents and workers are told their address, and need not look for it.
        os.environ.update(NO_IDLE_WORKERS | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
        with without_api_server(), known_address(self._address):
            start.main(options, standalone_mode=False)

    def _lead(self, variables: dict[str, str]) -> int:
        self._wait("the other nodes", lambda: len(list(self._meeting.glob("ready-*[0-9]"))) == self._count)
        variables = variables | {"RAY_ADDRESS": f"{self._address}:{self._first_port}"}
        write_atomically(
            self._meeting / "environment", "".join(f"{name}={value}\n" for name, value in variables.items())
        )
        if not (command := os.environ.get("COMMAND")):
            self._wait(None, (self._meeting / "stop").exists)
            return 0
        with (self._meeting.parent / "ray-driver.log").open("a") as log:
            driver = subprocess.Popen(["bash", "-c", command], stdout=log, stderr=log, env=os.environ | variables)
        self._wait(None, lambda: driver.poll() is not None)
        return driver.returncode if driver.returncode >= 0 else 128 - driver.returncode

    def _wait(self, bounded_wait_for: str | None, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _JOIN_SECONDS
        while not is_over():
            if signal.sigtimedwait(_STOP_SIGNALS, 0.5):
                (self._meeting / "stop").touch()
            if bounded_wait_for and time.monotonic() > deadline:
                sys.exit(f"error: {socket.gethostname()} waited {_JOIN_SECONDS} s for {bounded_wait_for}")


def _own_address(addresses: list[str], index: int) -> str:
    """The address from which this node reaches the next. Its own name often resolves to loopback."""
    if len(addresses) == 1:
        return "127.0.0.1"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((addresses[(index + 1) % len(addresses)], 1))  # looks up the route, and sends nothing
        return probe.getsockname()[0]


def main() -> None:
    """The arguments are the folder where the nodes meet, and their addresses."""
    first_of_step = int(os.environ.get("NEMO_EXT_FIRST_NODE", 0))
    Node(Path(sys.argv[1]), sys.argv[2:], first_of_step + int(os.environ["SLURM_NODEID"])).run()


if __name__ == "__main__":
    main()
