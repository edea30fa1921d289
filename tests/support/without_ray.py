"""Runs the real command or program with one rank and one engine inside its own process, which starts in a moment.

For what the driver decides. Whatever depends on Ray, or on several processes, needs `tests.support.command`.
"""

import multiprocessing
import os
import sys
import uuid
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

import tests.support.ranks  # noqa: F401 - it sets up the fork server

_DEADLINE_SECONDS = 300


class _Replica:
    name = "engine 0"

    def __init__(self, engine):
        self._engine = engine

    def is_alive(self):
        return True

    def submit(self, method, *args):
        call = Future()
        call.deadline = 0  # it is done already
        call.set_result(getattr(self._engine, method)(*args))
        return call


def _workers(recipe, layout, logs, trains):
    from nemo_ext.models.pretrained import Pretrained
    from nemo_ext.policy.in_process import trainer_in_this_process
    from nemo_ext.rollout.transformers_engine import TransformersEngine

    ranks, engines = trainer_in_this_process(recipe, Pretrained(recipe.model.path), trains).ranks, []
    if recipe.engine:
        engine = TransformersEngine(recipe)
        engine.transport = "host"  # it is its own connection
        ranks.call("connect", engine)
        engines.append(_Replica(engine))
    return SimpleNamespace(ranks=ranks, engines=engines)


def _main(function, args, cwd, log):
    from nemo_ext.cluster import placement

    os.chdir(cwd)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(file, stream)
    placement.Workers, placement.ray_session = _workers, lambda *_: nullcontext()
    function(*args)


def run_program(function, *args, cwd, status=0):
    """Calls the function in a new process, and returns all that it printed."""
    log = Path(cwd) / f"{uuid.uuid4().hex}.log"
    process = multiprocessing.get_context("forkserver").Process(target=_main, args=(function, args, cwd, log))
    process.start()
    try:
        process.join(_DEADLINE_SECONDS)
        assert process.exitcode == status, log.read_text()
    finally:
        process.kill()
    return log.read_text()


def command_line(*args):
    from nemo_ext.cli import main

    sys.argv = ["nemo-ext", *map(str, args)]
    main()


def quick_nemo_ext(*args, cwd, status=0):
    return run_program(command_line, *args, cwd=cwd, status=status)
