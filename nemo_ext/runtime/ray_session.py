"""Connects this process to Ray, by joining a running cluster or by starting a private instance on this machine.

A private instance listens only on the loopback address, and contacts no other host.
"""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray

from nemo_ext.compat import ray_patches
from nemo_ext.config.cluster import Cluster
from nemo_ext.core.errors import UserError, WorkerFailure
from nemo_ext.system import stopping
from nemo_ext.system.ports import LOOPBACK_ENVIRONMENT, socket_folder
from nemo_ext.system.processes import kill_all

ray_patches.disable_auto_init()

# The number of CPUs declared to Ray. Our actors request none, but those that a NeMo-RL environment starts do.
LOGICAL_CPUS = 64
# Without these variables, Ray would start an idle worker process for each of those CPUs.
NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
PRIVATE_ENVIRONMENT = {
    **NO_IDLE_WORKERS,
    **LOOPBACK_ENVIRONMENT,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray replaces 127.0.0.1 with the machine's own address
    "RAY_USAGE_STATS_ENABLED": "0",
}
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}  # each worker has a log of its own


def keep_ray_logs(session_root: str, to: Path) -> None:
    """Copies Ray's own logs from its temporary folder `session_root` to the folder `to`.

    The temporary folder is removed when Ray stops, which would lose what Ray's processes logged about a failure.
    """
    with suppress(OSError):  # an error here must not hide the failure itself
        shutil.copytree(Path(session_root) / "session_latest" / "logs", to, dirs_exist_ok=True)


@contextmanager
def ray_session(cluster: Cluster, logs: Path | None = None) -> Iterator[None]:
    """Connects to Ray for the length of a `with` block: to the cluster at `cluster.ray_address`, or else a private one.

    If a worker fails, a private instance's own logs are copied under `logs`.
    """
    address = cluster.ray_address
    with _joined_ray(address) if address else private_ray(cluster, logs):
        yield


@contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    """Connects to the running Ray cluster at `address` for the length of a `with` block."""
    own = os.environ.get("NEMO_EXT_NODE_ADDRESS")
    try:
        with ray_patches.known_address(own):
            _init(address, _node_ip_address=own)
    except ConnectionError as error:
        raise UserError(f"no Ray cluster answers at cluster.address={address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def join_the_drivers_ray(address: str) -> None:
    """Connects a child process of the driver to the driver's Ray cluster, at `address`.

    The connection is never closed, since the process ends with the driver.
    """
    own = os.environ.get("NEMO_EXT_NODE_ADDRESS") or ("127.0.0.1" if address.startswith("127.") else None)
    with ray_patches.known_address(own):
        _init(address, _node_ip_address=own)


@contextmanager
def private_ray(cluster: Cluster, logs: Path | None = None) -> Iterator[None]:
    """Starts a Ray instance on this machine alone, and stops all its processes when the `with` block ends.

    If Ray or a worker fails, Ray's own logs are copied to `logs / "ray"`. Raises UserError if the recipe needs several
    nodes.
    """
    if cluster.nodes > 1:
        raise UserError(
            f"cluster.nodes={cluster.nodes} needs a running Ray cluster: use `nemo-ext submit`, or set cluster.address"
        )
    folder = socket_folder("ray-")
    with (
        mock.patch.dict(os.environ, PRIVATE_ENVIRONMENT),
        ray_patches.on_loopback(),
        ray_patches.without_api_server(),
    ):
        try:
            _init("local", num_cpus=LOGICAL_CPUS, include_dashboard=False, _temp_dir=folder)
            yield
        except (WorkerFailure, ray.exceptions.RayError, ConnectionError):
            if logs:
                keep_ray_logs(folder, logs / "ray")
            raise
        finally:
            _shut_down(_processes_of(folder))
            shutil.rmtree(folder, ignore_errors=True)


def _init(address: str, **options: Any) -> None:
    """Calls `ray.init`, without letting Ray replace the signal handlers of a run that can save a checkpoint.

    Ray's SIGTERM handler exits at once. That suits every command except a run that should save first.
    """
    without_its_handler = ray_patches.without_sigterm_handler() if stopping.is_listening() else nullcontext()
    with stopping.restoring_signal_handlers(), without_its_handler:
        ray.init(address, **options, **_QUIET)


def _processes_of(session_root: str) -> list[psutil.Process]:
    """Returns the daemons of the private Ray instance in the folder `session_root`, and their descendants.

    Ray's daemons have that folder in their command lines. Any other child of this process is the user's.
    """
    processes = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(session_root in argument for argument in child.cmdline()):
                processes += [child, *child.children(recursive=True)]
    return processes


def _shut_down(processes: list[psutil.Process]) -> None:
    """Shuts Ray down, and then kills any of `processes` that are left.

    Ray itself leaves behind workers that are blocked in a collective, and any process that a worker started.
    """
    with stopping.uninterrupted(), ExitStack() as stack:
        stack.callback(kill_all, processes)
        ray.shutdown()
