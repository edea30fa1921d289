"""A script that checks, on real Ray, that an engine's routes bypass the driver and outlive the engine's process."""

from pathlib import Path

import numpy as np
import psutil
import pytest

from nemo_ext.config.cluster import Cluster
from nemo_ext.core.errors import RunError, WorkerFailure
from nemo_ext.core.trajectory import Completion
from nemo_ext.inference.engine import Engine, Output, Progress
from nemo_ext.runtime.actors import Supervision
from nemo_ext.runtime.handles import results
from nemo_ext.runtime.ray_actor import RayActor
from nemo_ext.runtime.ray_session import private_ray

ANSWERS = 20


def routes_of(request):
    return np.random.default_rng(request).integers(0, 128, (1000, 48, 8), np.uint8)


class PausedEngine:
    def pause(self):
        answers = (Completion(np.arange(2), np.zeros(2), False, 0, routes_of(each)) for each in range(ANSWERS))
        return Progress([Output(request, answer, False) for request, answer in enumerate(answers)])

    def advance(self, requests):
        raise RunError("the engine is broken")


def mapped_bytes():
    """Returns how much of Ray's object store this process has read."""
    return sum(each.rss for each in psutil.Process().memory_maps() if "plasma" in each.path)


def main():
    with private_ray(Cluster()):
        engine = RayActor("engine", Supervision(Path.cwd(), 300))
        results([engine.create("tests.support.bulk:PausedEngine", {})])
        (progress,) = results([engine.submit(Engine.pause)])
        with pytest.raises(RunError, match="is broken"):
            results([engine.submit(Engine.advance, [])])
        engine.kill()
        with pytest.raises(WorkerFailure, match="died"):
            while True:  # Ray kills the process a moment later
                results([engine.ping()])
        unread = mapped_bytes()
        assert [output.request for output in progress.outputs] == list(range(ANSWERS))
        assert all(np.array_equal(each.completion.routes, routes_of(each.request)) for each in progress.outputs)
        assert mapped_bytes() - unread > 0.9 * ANSWERS * routes_of(0).nbytes


if __name__ == "__main__":
    main()
