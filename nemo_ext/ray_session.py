"""Joins a Ray cluster, or starts a private one that listens on loopback only and contacts nothing."""

import logging
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import psutil
import ray
from ray._private import auto_init_hook, ray_constants, services
from ray._private.node import Node

from nemo_ext.config.schema import Cluster
from nemo_ext.errors import UserError, WorkerFailure

# Or a thread that outlives our session would have Ray start a cluster of its own, with none of these precautions.
auto_init_hook.enable_auto_connect = False

# Our actors ask for none of these, but those that a NeMo-RL environment starts do.
LOGICAL_CPUS = 64
NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}  # or one for each
PRIVATE_ENVIRONMENT = NO_IDLE_WORKERS | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for the machine's outside address
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}  # each worker has a log of its own
_LONGEST_TEMP_ROOT = 24  # Ray's socket paths add about 80 characters, and a Unix socket allows 107


def cluster_address(cluster: Cluster) -> str | None:
    return cluster.address or os.environ.get("RAY_ADDRESS")


def short_temp_folder() -> str:
    root = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="ray-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")


def keep_ray_logs(session_root: str, to: Path) -> None:
    """Ray's temporary folder is removed, and with it would go what its own processes said of a failure."""
    with suppress(OSError):  # the failure itself matters more
        shutil.copytree(Path(session_root) / "session_latest" / "logs", to, dirs_exist_ok=True)


def known_address(address: str | None) -> AbstractContextManager:
    """Even when it is told this node's address, Ray also looks for one by the route to a public server."""
    if address is None:
        return nullcontext()
    return mock.patch.object(services, "node_ip_address_from_perspective", lambda *args, **kwargs: address)


def without_api_server() -> AbstractContextManager:
    """Even without a dashboard, that server asks the cloud metadata addresses where it runs."""
    return mock.patch.object(Node, "start_api_server", lambda *args, **kwargs: None)


@contextmanager
def ray_session(cluster: Cluster, logs: Path | None = None) -> Iterator[None]:
    """A private Ray leaves its own logs in `logs` if a worker fails."""
    address = cluster_address(cluster)
    with _joined_ray(address) if address else private_ray(cluster, logs):
        yield


@contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    own = os.environ.get("NEMO_EXT_NODE_ADDRESS")
    try:
        with known_address(own):
            ray.init(address, _node_ip_address=own, **_QUIET)
    except ConnectionError as error:
        raise UserError(f"no Ray cluster answers at cluster.address={address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def private_ray(cluster: Cluster, logs: Path | None = None) -> Iterator[None]:
    if cluster.nodes > 1:
        raise UserError(
            f"cluster.nodes={cluster.nodes} needs a running Ray cluster: use `nemo-ext submit`, or set cluster.address"
        )
    folder = short_temp_folder()
    earlier = set(psutil.Process().children(recursive=True))
    with (
        mock.patch.dict(os.environ, PRIVATE_ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        without_api_server(),
    ):
        try:
            ray.init("local", num_cpus=LOGICAL_CPUS, include_dashboard=False, _temp_dir=folder, **_QUIET)
            yield
        except (WorkerFailure, ray.exceptions.RayError, ConnectionError):
            if logs:
                keep_ray_logs(folder, logs / "ray")
            raise
        finally:
            _shut_down(set(psutil.Process().children(recursive=True)) - earlier)
            shutil.rmtree(folder, ignore_errors=True)


def _shut_down(processes: set[psutil.Process]) -> None:
    """Ray leaves behind workers that are blocked in a collective, and any process that a worker started."""
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        ray.shutdown()
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(processes), timeout=1)
        signal.signal(signal.SIGINT, on_interrupt)
