"""A script that provokes the race in Ray that `ray_patches.get_borrowed` works round, and fails if it never occurs.

It sends one object reference to a multi-threaded actor again and again, each call at about the time that the previous
one ends, until Ray loses its record of the object.
"""

import os
import random
import time
from pathlib import Path
from unittest import mock

from nemo_ext.compat import ray_patches
from nemo_ext.config.cluster import Cluster
from nemo_ext.runtime.actors import Supervision
from nemo_ext.runtime.handles import results
from nemo_ext.runtime.object_store import InObjectStore
from nemo_ext.runtime.ray_actor import RayActor
from nemo_ext.runtime.ray_session import private_ray
from nemo_ext.system.threads import WorkerThread

_MOST_SECONDS = 600


class Borrower:
    def __init__(self):
        self._spy = ray_patches._received_again = mock.Mock(wraps=ray_patches._received_again)

    def fetch(self, stored):
        time.sleep(0.001)
        return WorkerThread().submit(stored.get).result()

    def losses(self):
        return self._spy.call_count


def main():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # the race needs threads that pre-empt each other
    chance, losses = random.Random(0), 0
    with private_ray(Cluster()):
        actor = RayActor("borrower", Supervision(Path.cwd(), 30), concurrency=16)
        results([actor.create("tests.support.borrowing:Borrower", {})])
        deadline = time.monotonic() + _MOST_SECONDS
        while not losses and time.monotonic() < deadline:
            stored, start = InObjectStore("a picture"), time.monotonic()
            calls = [actor.submit(Borrower.fetch, stored)]
            results(calls)
            seconds = min(time.monotonic() - start, 0.05)
            for _ in range(20):
                calls.append(actor.submit(Borrower.fetch, stored))
                time.sleep(seconds * chance.uniform(0.1, 1.1))
            assert set(results(calls)) == {"a picture"}
            losses = results([actor.submit(Borrower.losses)])[0]
    assert losses, "get_borrowed may no longer be needed"


if __name__ == "__main__":
    main()
