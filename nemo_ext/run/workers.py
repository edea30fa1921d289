"""Starts the trainer's ranks, the replicas and the tools' workers, each in its place."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nemo_ext.config.layout import Layout
from nemo_ext.config.parts import EngineSettings, TrainerSettings
from nemo_ext.config.requirements import packages_for
from nemo_ext.config.schema import Recipe
from nemo_ext.core.stored import InMemory, Store
from nemo_ext.envs.tools.pool import ToolPool, needs_workers
from nemo_ext.envs.tools.runner import RunnerSetup, ToolRunner
from nemo_ext.inference.actor_replica import ActorReplica
from nemo_ext.inference.replica import Replica
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.teacher import teacher_layout
from nemo_ext.runtime.actors import Actor, ActorTeam, Runtime, Supervision
from nemo_ext.runtime.choice import open_runtime
from nemo_ext.runtime.handles import Call, Team, results
from nemo_ext.runtime.slots import Slot, replica_slots
from nemo_ext.trainer.rank import Rank
from nemo_ext.trainer.storage import storage_seconds
from nemo_ext.trainer.teacher import TeacherRanks
from nemo_ext.trainer.trainer import Trainer
from nemo_ext.weights.connecting import Connector

log = logging.getLogger(__name__)

_RANK = "nemo_ext.trainer.starting:new_rank"
_TOOL_RUNNER = "nemo_ext.envs.tools.runner:PooledToolRunner"
_TRAINER_ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # sequence parallelism relies on the launch order
_TOOL_WORKERS_ON_A_GPU_NODE = 4


class GenerationWorkers:
    """The processes that generate: the replicas, and the tools' workers."""

    def __init__(self, layout: Layout, model: Pretrained) -> None:
        self.layout, self.model = layout, model
        self.replicas: list[Replica] = []
        self.tool_pool: ToolPool | None = None
        self.store: Store = InMemory  # holds the images that several turns of an episode refer to


class Workers(GenerationWorkers):
    """All the processes of a run: the trainer's ranks, and those that generate."""

    def __init__(self, recipe: Recipe, layout: Layout, model: Pretrained, ranks: Team[Rank], host: str) -> None:
        """`host` is the address of the node of rank 0."""
        super().__init__(layout, model)
        settings = TrainerSettings.of(recipe)
        self.trainer = Trainer(ranks, settings, layout, model)
        self.bandwidth = 0.0  # between the ranks, in GB/s
        self._connector = Connector(ranks, settings, layout, model, recipe.weight_transport, host)

    def connect(self) -> None:
        """Joins ranks and replicas for refits. It is needed again once a replica has been restarted."""
        self._connector.connect([replica.engine for replica in self.replicas])


@contextmanager
def start_workers(recipe: Recipe, layout: Layout, logs: Path, *, trains: bool) -> Iterator[Workers]:
    """Starts a run's workers, which end with the block. Without `trains`, the ranks build no optimizer."""
    with _supervised_runtime(recipe, logs) as (runtime, supervision):
        yield workers_on(runtime, recipe, layout, supervision, trains)


@contextmanager
def start_generation_workers(recipe: Recipe, layout: Layout, logs: Path) -> Iterator[GenerationWorkers]:
    """Starts the replicas and the tools' workers, which end with the block, and no trainer."""
    with _supervised_runtime(recipe, logs) as (runtime, supervision):
        yield generation_workers_on(runtime, recipe, layout, supervision)


@contextmanager
def _supervised_runtime(recipe: Recipe, logs: Path) -> Iterator[tuple[Runtime, Supervision]]:
    logs.mkdir(parents=True, exist_ok=True)
    storage = storage_seconds(recipe.model, recipe.cluster, Pretrained(recipe.model.path))
    supervision = Supervision(logs.absolute(), recipe.faults.timeout_minutes * 60, storage)
    with open_runtime(recipe.cluster, packages_for(recipe), supervision, recipe.tools.is_on) as runtime:
        yield runtime, supervision


def generation_workers_on(
    runtime: Runtime, recipe: Recipe, layout: Layout, supervision: Supervision
) -> GenerationWorkers:
    """Starts the workers that generate on an open runtime, and waits until they are ready."""
    workers = GenerationWorkers(layout, Pretrained(recipe.model.path))
    # With no trainer to lend their memory to, the engines never sleep.
    settings = replace(EngineSettings.of(recipe, layout), uses_sleep_mode=False)
    slots = runtime.slots(recipe.cluster, layout.ranks)
    results(_start_generation(workers, runtime, recipe, settings, slots, _cores(recipe), supervision))
    log.info("Engine: %d x %s", layout.replicas, recipe.engine)
    return workers


def workers_on(runtime: Runtime, recipe: Recipe, layout: Layout, supervision: Supervision, trains: bool) -> Workers:
    """Starts all of a run's workers at once on an open runtime, and waits until they are ready."""
    cluster, model = recipe.cluster, Pretrained(recipe.model.path)
    slots = runtime.slots(cluster, layout.ranks)
    is_separate, host = recipe.rollout.placement == "separate", slots[0].host
    cores = _cores(recipe)
    if layout.replicas and is_separate and recipe.rollout.steps_ahead:
        cores //= 2  # trainer and engines work at once

    ranks, starting = _start_ranks(runtime, "trainer", recipe, layout, slots, cores, supervision)
    if recipe.teacher.path:
        teacher = Pretrained(recipe.teacher.path)
        teachers_recipe, teachers_layout = recipe.for_the_teacher(), teacher_layout(recipe, teacher)
        places = slots if cluster.has_gpus else runtime.slots(cluster, teachers_layout.ranks)
        reading = replace(supervision, storage_seconds=storage_seconds(teachers_recipe.model, cluster, teacher))
        teachers, calls = _start_ranks(runtime, "teacher", teachers_recipe, teachers_layout, places, cores, reading)
        starting += calls
    workers = Workers(recipe, layout, model, ActorTeam(ranks), host)
    settings = EngineSettings.of(recipe, layout)
    starting += _start_generation(workers, runtime, recipe, settings, slots, cores, supervision)
    # On shared GPUs vLLM must size its cache, and fall asleep, before the trainer allocates anything.
    results(starting)

    team = _joined(ranks, host)
    workers.bandwidth = team.call(Rank.check_collectives)[0]  # before any weight is read
    if recipe.teacher.path:  # first, so that it has left the GPUs when the trainer is built
        teaching = _joined(teachers, host)
        log.info("Teacher: %s, %s", teachers_layout, teaching.call(Rank.build, False)[0])
        workers.trainer.teacher = TeacherRanks(teaching, TrainerSettings.of(teachers_recipe), teachers_layout, teacher)
    log.info("Trainer: %s", team.call(Rank.build, trains)[0])
    if workers.replicas:
        log.info("Engine: %d x %s, refitted by %s transfer", layout.replicas, recipe.engine, recipe.weight_transport)
        workers.connect()
    return workers


def _cores(recipe: Recipe) -> int:
    """Returns the number of CPU cores of all nodes, taking each to have as many as this one."""
    return len(os.sched_getaffinity(0)) * recipe.cluster.nodes


def _start_generation(
    workers: GenerationWorkers,
    runtime: Runtime,
    recipe: Recipe,
    settings: EngineSettings,
    slots: list[Slot],
    cores: int,
    supervision: Supervision,
) -> list[Call[None]]:
    """Adds the replicas and the tool pool to `workers`. They are ready once the returned calls have ended."""
    layout, starting = workers.layout, []
    workers.store = runtime.store
    threads = cores // max(layout.replicas * layout.replica_ranks, 1)
    for index, own in enumerate(replica_slots(layout, slots, recipe.rollout.placement == "separate")):
        replica = ActorReplica(f"engine {index}", settings, runtime, own, threads, supervision)
        workers.replicas.append(replica)
        starting += replica.start()
    if layout.replicas and recipe.tools.is_on:
        workers.tool_pool, calls = start_tool_pool(runtime, recipe, workers.model, slots, supervision)
        starting += calls
    return starting


def _start_ranks(
    runtime: Runtime,
    name: str,
    recipe: Recipe,
    layout: Layout,
    slots: Sequence[Slot],
    cores: int,
    supervision: Supervision,
) -> tuple[list[Actor[Rank]], list[Call[None]]]:
    ranks: list[Actor[Rank]] = []
    starting: list[Call[None]] = []
    for rank, slot in enumerate(slots[: layout.ranks]):
        ranks.append(runtime.actor(f"{name} rank {rank}", slot, supervision))
        environment = slot.environment(cores // layout.ranks) | _TRAINER_ENVIRONMENT
        if recipe.kernels == "triton" and not recipe.cluster.has_gpus:
            environment["TRITON_INTERPRET"] = "1"
        starting.append(ranks[-1].create(_RANK, environment, TrainerSettings.of(recipe), layout, rank, slot.device))
    return ranks, starting


def _joined(ranks: Sequence[Actor[Rank]], host: str) -> Team[Rank]:
    team = ActorTeam(ranks)
    (port,) = results([ranks[0].submit(Rank.open_store, host)])
    team.call(Rank.join_at, host, port)
    return team


def start_tool_pool(
    runtime: Runtime, recipe: Recipe, model: Pretrained, slots: Sequence[Slot], supervision: Supervision
) -> tuple[ToolPool, list[Call[None]]]:
    """The pool of tool workers, dealt round the slots' nodes. They are ready once the calls have returned."""
    settings = recipe.tools
    setup = RunnerSetup(
        settings,
        model.chat.resizer(recipe.data),
        recipe.rollout.max_images,
        runtime.store,
        videos=model.chat.video_reader(recipe.data),
        video_tokens=max(recipe.rollout.max_new_tokens // settings.max_turns, 1),
    )
    nodes = list(dict.fromkeys(Slot(slot.node, slot.host) for slot in slots))
    by_default = _TOOL_WORKERS_ON_A_GPU_NODE * len(nodes) if recipe.cluster.has_gpus else 1
    count = (settings.workers or by_default) if needs_workers(settings) else 0
    # No call may wait in an actor's queue behind a slow tool's, or for longer than its worker counts as stuck.
    threads = settings.concurrency * (len(settings.use) + 1) + 1
    supervision = replace(supervision, timeout=supervision.timeout + settings.timeout)
    actors: list[Actor[ToolRunner]] = []
    starting = []
    for index in range(count):
        node = nodes[index % len(nodes)]
        actors.append(runtime.actor(f"tool worker {index}", node, supervision, concurrency=threads))
        starting.append(actors[-1].create(_TOOL_RUNNER, node.environment(threads=1), setup))
    return ToolPool(setup, actors), starting
