"""The local runtime: calls to its workers, their failures and clean-up, and when a run chooses it over Ray."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from nemo_ext.config.cluster import Cluster
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError, WorkerFailure
from nemo_ext.runtime.actors import Supervision
from nemo_ext.runtime.handles import Cause, results
from nemo_ext.runtime.local import _preloaded_for, local_runtime
from nemo_ext.runtime.slots import Slot
from tests.support.command import Command
from tests.support.plain_worker import PlainWorker

WORKER = "tests.support.plain_worker:PlainWorker"


@pytest.fixture
def start(tmp_path):
    with local_runtime() as runtime:

        def start(name="worker", seconds=60, concurrency=1, **environment):
            (slot,) = runtime.slots(Cluster(), 1)
            actor = runtime.actor(name, slot, Supervision(tmp_path, seconds), concurrency)
            results([actor.create(WORKER, environment)])
            return actor

        yield start


def ask(actor, method, *args):
    return results([actor.submit(method, *args)])[0]


def has_ended(pid):
    return not psutil.wait_procs([psutil.Process(pid)], timeout=5)[1] if psutil.pid_exists(pid) else True


def test_calls_run_in_order_on_the_arguments_as_they_were_when_submitted(start):
    actor, values = start(GREETING="hello"), [0]
    calls = []
    for number in range(50):
        values[0] = number
        calls.append(actor.submit(PlainWorker.keep, values))
    assert results(calls)[-1] == [[number] for number in range(50)]
    large = os.urandom(2**23)
    assert ask(actor, PlainWorker.keep, actor.share(large))[-1] == large
    assert ask(actor, PlainWorker.variable, "GREETING") == "hello"
    assert ask(actor, PlainWorker.variable, "GLOO_SOCKET_IFNAME") == "lo"


def test_a_handle_can_be_sent_to_another_worker_and_one_worker_can_take_calls_at_once(start):
    first, second = start("first"), start("second", concurrency=2)
    assert ask(first, PlainWorker.pid_of, second) == ask(second, PlainWorker.pid) != ask(first, PlainWorker.pid)
    assert sorted(results([second.submit(PlainWorker.meet) for _ in range(2)])) == [0, 1]


def test_our_errors_come_back_as_they_are_and_others_name_the_worker_and_its_log(start):
    actor = start()
    with pytest.raises(UserError, match=r"^yours$"):
        ask(actor, PlainWorker.fail, UserError("yours"))
    with pytest.raises(WorkerFailure, match=r"worker failed: KeyError\('odd'\). Its log is .*worker.log"):
        ask(actor, PlainWorker.fail, KeyError("odd"))
    with pytest.raises(WorkerFailure, match="cannot pickle"):
        ask(actor, PlainWorker.lock)
    assert "KeyError: 'odd'" in actor.log.read_text() and ask(actor, PlainWorker.keep, 1) == [1]
    with pytest.raises(TypeError, match="cannot pickle"):
        actor.submit(PlainWorker.keep, threading.Lock())


def test_the_worker_that_raised_is_blamed_and_not_the_one_that_lost_its_connection_to_it(start):
    calls = [
        start("peer").submit(PlainWorker.fail, BrokenPipeError()),
        start("culprit").submit(PlainWorker.fail, KeyError("Connection closed")),  # the text must not matter
    ]
    with pytest.raises(WorkerFailure, match="culprit failed: KeyError"):
        results(calls)
    with pytest.raises(WorkerFailure, match=r"peer failed: BrokenPipeError\(\)"):
        results(calls[:1])


def test_a_death_is_seen_though_a_child_holds_the_socket_and_the_child_is_killed(start):
    actor = start()
    worker, child = ask(actor, PlainWorker.pid), ask(actor, PlainWorker.fork)
    waiting = actor.submit(PlainWorker.sleep)
    os.kill(worker, signal.SIGSEGV)
    with pytest.raises(WorkerFailure, match=r"its process died \(Segmentation fault\)"):
        results([waiting])
    with pytest.raises(WorkerFailure, match="its process died"):
        results([actor.ping()])
    assert waiting.cause is Cause.DIED and has_ended(child)


def test_a_stuck_call_is_named_with_its_line_and_a_stop_signal_does_not_end_a_worker(start):
    actor = start(seconds=2)
    os.kill(ask(actor, PlainWorker.pid), signal.SIGTERM)
    with pytest.raises(WorkerFailure, match=r"stuck .* worker is in sleep \(.*plain_worker.py:\d+\)"):
        ask(actor, PlainWorker.sleep)


def test_workers_end_when_the_driver_is_killed_even_if_they_are_stopped(tmp_path):
    program = f"""
import pathlib, signal, time
from nemo_ext.runtime import actors, handles, local
signal.signal(signal.SIGHUP, signal.SIG_IGN)  # or the kernel's SIGHUP to a stopped orphan would end the worker
with local.local_runtime() as runtime:
    actor = runtime.actor("worker", None, actors.Supervision(pathlib.Path.cwd(), 60))
    handles.results([actor.create("{WORKER}", {{}})])
    print("ready", flush=True)
    time.sleep(600)
"""
    with Command(cwd=tmp_path, python=("-c", program), env={"TMPDIR": str(tmp_path)}) as driver:
        driver.wait_for("ready")
        (worker,) = (each for each in driver.processes() if "local_worker" in " ".join(each.cmdline()))
        worker.suspend()
        driver.process.kill()
        deadline = time.monotonic() + 10
        while driver.processes():
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_only_cpu_workers_without_vllm_or_the_interpreter_are_forked():
    rank, engine = "nemo_ext.trainer.starting:new_rank", "nemo_ext.inference.vllm_engine:VllmEngine"
    cpu, gpu = Slot("", "").environment(1), Slot("", "", ("0",)).environment(1)
    assert _preloaded_for(rank, cpu) == ("nemo_ext.trainer.megatron_rank",)
    for path, environment in ((rank, gpu), (engine, cpu), (rank, cpu | {"TRITON_INTERPRET": "1"})):
        assert _preloaded_for(path, environment) is None


def test_ranks_take_the_visible_gpus_and_too_few_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with local_runtime() as runtime:
        slots = runtime.slots(Cluster(gpus_per_node=2), 2)
        assert [(slot.device, slot.environment(1)["CUDA_VISIBLE_DEVICES"]) for slot in slots] == [
            ("cuda:0", "5,2"),
            ("cuda:1", "5,2"),
        ]
        with pytest.raises(UserError, match="gpus_per_node=4, but this machine has 3 GPUs"):
            runtime.slots(Cluster(gpus_per_node=4), 4)


def test_the_default_is_local_unless_there_are_several_nodes_or_a_ray_to_join(monkeypatch):
    def on_ray(*overrides):
        return load_recipe("tiny-grpo", list(overrides)).cluster.runs_on_ray

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert not on_ray() and not on_ray("cluster.gpus_per_node=8")
    assert on_ray("cluster.runtime=ray") and on_ray("cluster.nodes=2") and on_ray("cluster.address=127.0.0.1:1")
    with pytest.raises(UserError, match="runtime=local runs on this machine alone"):
        on_ray("cluster.runtime=local", "cluster.nodes=2")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    assert on_ray() and not on_ray("cluster.runtime=local")


def test_a_local_run_does_not_import_ray():
    program = """
import pathlib, sys, nemo_ext.cli, nemo_ext.commands.train, nemo_ext.learner.learner
from nemo_ext.config.cluster import Cluster
from nemo_ext.runtime import actors, choice
with choice.open_runtime(Cluster(runtime="local"), [], actors.Supervision(pathlib.Path.cwd(), 60), has_tools=False):
    pass
sys.exit("ray" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
