"""Keeps Ray from contacting outside addresses, starting a cluster unasked, handling SIGTERM, and hanging in `get`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import ray
from ray._private import auto_init_hook, ray_constants, services, utils
from ray._private.node import Node

NEEDED_BY = {"ray": "==2.61.*"}

_FIRST_WAIT_SECONDS = 1.0


def disable_auto_init() -> None:
    """Turns off Ray's automatic `ray.init()` on first use.

    Otherwise a thread that calls Ray after it has been shut down would start a new cluster, without this module's
    patches.
    """
    auto_init_hook.enable_auto_connect = False


def known_address(address: str | None) -> AbstractContextManager:
    """Returns a context manager in which Ray takes `address` as this node's IP address without looking it up.

    Even when it is given the address, Ray also looks for one from the route to a public server. If `address` is None,
    nothing is patched.
    """
    if address is None:
        return nullcontext()
    return mock.patch.object(services, "node_ip_address_from_perspective", lambda *args, **kwargs: address)


def without_api_server() -> AbstractContextManager:
    """Returns a context manager in which Ray starts a node without its API server.

    Even with the dashboard off, that server queries the cloud metadata addresses to find out where it runs.
    """
    return mock.patch.object(Node, "start_api_server", lambda *args, **kwargs: None)


def on_loopback() -> AbstractContextManager:
    """Returns a context manager in which Ray keeps 127.0.0.1 instead of swapping it for the machine's outside address.

    Ray has an environment variable for this, but reads it only on import.
    """
    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_sigterm_handler() -> AbstractContextManager:
    """Returns a context manager in which Ray does not install its SIGTERM handler.

    That handler exits at once, before a run could save a checkpoint.
    """
    return mock.patch.object(utils, "set_sigterm_handler")


def get_borrowed(reference: Any) -> Any:
    """Fetches a Ray object that another process owns, working round a race in which `ray.get` waits for ever.

    When a thread drops the last copy of a reference, Ray deletes its local record of the object a moment later. If
    another thread received the same reference in between, it is left without a record. So after each timeout this
    restores the record and tries again.
    """
    seconds = _FIRST_WAIT_SECONDS
    while True:
        try:
            return ray.get(reference, timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            reference = _received_again(reference)
            seconds *= 2  # the object may be slow to arrive, and not lost


def _received_again(reference: Any) -> Any:
    """Sends a reference through the object store and back, which makes Ray recreate its local record of the object."""
    (reference,) = ray.get(ray.put([reference]))
    return reference
