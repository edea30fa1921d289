"""The placement of ranks on GPUs under Ray, and the timeouts of their calls."""

import pytest

from nemo_ext.config.cluster import Cluster
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import WorkerFailure
from nemo_ext.runtime.actors import Supervision
from nemo_ext.runtime.handles import results
from nemo_ext.trainer.rank import Rank
from tests.support.command import nemo_ext


def place_eight_gpus_and_outlast_a_timeout(logs):
    from nemo_ext.runtime import ray_placement as placement
    from nemo_ext.runtime.ray_actor import RayActor
    from nemo_ext.runtime.ray_session import private_ray

    recipe, supervision = load_recipe("tiny-grpo", ["cluster.gpus_per_node=8"]), Supervision(logs, 1, 60)
    with private_ray(Cluster()):
        slots = placement.gpu_slots(recipe.cluster, placement.checked_nodes(recipe.cluster, [], supervision))
        assert [slot.gpus[slot.index] for slot in slots] == ["2", "3", "4", "5", "8", "9", "10", "11"]
        actor = RayActor("slow disk", supervision)
        results([actor.create("tests.support.tools:SlowDisk", {})])
        results([actor.submit(Rank.load, 2)])
        with pytest.raises(WorkerFailure, match="stuck"):
            results([actor.submit(Rank.update, 2)])


def test_ranks_take_gpus_in_order_and_only_storage_gets_the_plans_time(tmp_path):
    program = f"import pathlib, {__name__} as t; t.place_eight_gpus_and_outlast_a_timeout(pathlib.Path.cwd())"
    gpus = {"CUDA_VISIBLE_DEVICES": "2,3,4,5,8,9,10,11", "RAY_OVERRIDE_RESOURCES": '{"GPU": 8}'}
    nemo_ext(cwd=tmp_path, env=gpus, python=("-c", program))
