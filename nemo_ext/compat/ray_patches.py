"""Keeps Ray from contacting outside addresses, from starting by itself, and from taking over SIGTERM."""

from contextlib import AbstractContextManager, nullcontext
from unittest import mock

from ray._private import auto_init_hook, ray_constants, services, utils
from ray._private.node import Node

NEEDED_BY = {"ray": "==2.61.*"}


def forbid_starting_by_itself() -> None:
    """Or a thread that outlives our session would have Ray start a cluster, with none of these precautions."""
    auto_init_hook.enable_auto_connect = False


def known_address(address: str | None) -> AbstractContextManager:
    """Even when it is told this node's address, Ray also looks for one by the route to a public server."""
    if address is None:
        return nullcontext()
    return mock.patch.object(services, "node_ip_address_from_perspective", lambda *args, **kwargs: address)


def without_api_server() -> AbstractContextManager:
    """Even without a dashboard, that server asks the cloud metadata addresses where it runs."""
    return mock.patch.object(Node, "start_api_server", lambda *args, **kwargs: None)


def on_loopback() -> AbstractContextManager:
    """Ray has read the variable for this on import, and would swap 127.0.0.1 for the machine's outside address."""
    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_sigterm_handler() -> AbstractContextManager:
    """Ray's handler exits on the spot, before a run could save."""
    return mock.patch.object(utils, "set_sigterm_handler")
