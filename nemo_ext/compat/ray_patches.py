"""Keeps Ray from contacting outside addresses, starting by itself, taking over SIGTERM, and losing an object."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import ray
from ray._private import auto_init_hook, ray_constants, services, utils
from ray._private.node import Node

NEEDED_BY = {"ray": "==2.61.*"}

_FIRST_WAIT_SECONDS = 1.0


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


def get_borrowed(reference: Any) -> Any:
    """`ray.get` for an object of another process, which could otherwise wait for ever.

    When a thread drops the last copy of a reference, Ray deletes its note of the object a moment later. If another
    thread received the same reference in between, that one is left without a note.
    """
    seconds = _FIRST_WAIT_SECONDS
    while True:
        try:
            return ray.get(reference, timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            reference = _received_again(reference)
            seconds *= 2  # it may only be slow to arrive


def _received_again(reference: Any) -> Any:
    """Unpacking a reference makes Ray write its note anew."""
    (reference,) = ray.get(ray.put([reference]))
    return reference
