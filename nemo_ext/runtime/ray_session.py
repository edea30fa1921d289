"""Joins a Ray cluster, or starts a private one that listens on loopback only and contacts nothing."""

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

# Our actors ask for none of these, but those that a NeMo-RL environment starts do.
LOGICAL_CPUS = 64
NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}  # or one for each
PRIVATE_ENVIRONMENT = {
    **NO_IDLE_WORKERS,
    **LOOPBACK_ENVIRONMENT,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for the machine's outside address
    "RAY_USAGE_STATS_ENABLED": "0",
}
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}  # each worker has a log of its own


def keep_ray_logs(session_root: str, to: Path) -> None:
    """Ray's temporary folder is removed, and with it would go what its own processes said of a failure."""
    with suppress(OSError):  # the failure itself matters more
        shutil.copytree(Path(session_root) / "session_latest" / "logs", to, dirs_exist_ok=True)


@contextmanager
def ray_session(cluster: Cluster, logs: Path | None = None) -> Iterator[None]:
    """A private Ray leaves its own logs in `logs` if a worker fails."""
    address = cluster.ray_address
    with _joined_ray(address) if address else private_ray(cluster, logs):
        yield


@contextmanager
def _joined_ray(address: str) -> Iterator[None]:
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
    """For a process that the driver has started, and that ends with it."""
    own = os.environ.get("NEMO_EXT_NODE_ADDRESS") or ("127.0.0.1" if address.startswith("127.") else None)
    with ray_patches.known_address(own):
        _init(address, _node_ip_address=own)


@contextmanager
def private_ray(cluster: Cluster, logs: Path | None = None) -> Iterator[None]:
    """Ray on this machine alone, for the length of the block. If it fails, its logs are kept in `logs`."""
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
    """Ray's handler of SIGTERM exits on the spot, which suits every command but a run that can save."""
    without_its_handler = ray_patches.without_sigterm_handler() if stopping.is_listening() else nullcontext()
    with stopping.restoring_signal_handlers(), without_its_handler:
        ray.init(address, **options, **_QUIET)


def _processes_of(session_root: str) -> list[psutil.Process]:
    """Ray's daemons name their folder in their arguments. Any other child is the user's."""
    processes = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(session_root in argument for argument in child.cmdline()):
                processes += [child, *child.children(recursive=True)]
    return processes


def _shut_down(processes: list[psutil.Process]) -> None:
    """Ray leaves behind workers that are blocked in a collective, and any process that a worker started."""
    with stopping.uninterrupted(), ExitStack() as stack:
        stack.callback(kill_all, processes)
        ray.shutdown()
