"""The fork server, a process that starts and kills the local runtime's worker processes.

Importing torch, transformers and Megatron takes most of a small run's time. The server imports them once, and then
forks a worker in milliseconds. The driver could not do that itself, because a fork is safe only before threads and CUDA
have started. The server also kills the workers when the driver ends, however it ends.

`multiprocessing` has a fork server too, but its children import the user's main script again.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from nemo_ext.core.errors import WorkerFailure
from nemo_ext.runtime import local_worker
from nemo_ext.runtime.host import compile_caches
from nemo_ext.system.child_process import ChildProcess
from nemo_ext.system.processes import ignore_stop_signals
from nemo_ext.system.quiet import quiet_libraries
from nemo_ext.system.threads import WorkerThread

# The modules that the driver, the trainer's ranks and the engines all import.
_COMMON_MODULES = ("transformers.modeling_utils", "transformers.processing_utils")
CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}
_REAP_SECONDS = 0.2


@dataclass(frozen=True)
class Launch:
    """A request to start one worker process, sent to the fork server, from which local workers are forked.

    It carries the driver's current working directory, import path and environment, which may have changed since the
    server started.
    """

    environment: dict[str, str]
    concurrency: int  # the most calls that the worker runs at a time
    log: Path
    preload: tuple[str, ...] | None  # modules to import before the fork; None spawns a fresh interpreter
    folder: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))


class ForkServer:
    """The driver's client for the fork server, a helper process that starts and kills local worker processes."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._thread = WorkerThread()  # in a thread, Ctrl-C cannot come between a request and its reply

    def start(self, launch: Launch, listener: socket.socket) -> int:
        """Starts a worker process that accepts calls on the `listener` socket, and returns its process id."""
        return self._request("start", launch, listener)

    def kill(self, worker: int) -> int:
        """Kills the process group of the worker with this process id, and returns the worker's exit code.

        The code is negative for a signal, as in `subprocess`. For a worker that has already ended, it is the code that
        it ended with.
        """
        return self._request("kill", worker)

    def _request(self, command: str, argument: Any, listener: socket.socket | None = None) -> Any:
        return self._thread.submit(partial(self._exchange, command, argument, listener)).result()

    def _exchange(self, command: str, argument: Any, listener: socket.socket | None) -> Any:
        """Sends one command to the fork server and returns the reply. Raises WorkerFailure if the server has died."""
        try:
            self._connection.send((command, argument))
            if listener:
                reduction.send_handle(self._connection, listener.fileno(), None)
            return self._connection.recv()
        except (EOFError, OSError):
            raise WorkerFailure("the process that starts local workers has died") from None


_forked: list[ForkServer] = []  # holds the server that `fork_early` started, which all this process's runs use


def fork_early() -> None:
    """Starts the fork server as a fork of this process, so that the two share one import of torch and transformers.

    Call this at the start of a program, before it has computed anything or started a thread. Without this call, each
    run spawns its own server. On a machine with GPUs the call does nothing, because a mere import may start CUDA there.
    """
    if _forked or Path("/dev/nvidiactl").exists():
        return
    for name in _COMMON_MODULES:
        importlib.import_module(name)
    ours, theirs = Pipe()

    def serve() -> None:
        ours.close()
        _serve(theirs)

    _fork(serve)
    theirs.close()
    _forked.append(ForkServer(ours))


@contextmanager
def fork_server() -> Iterator[ForkServer]:
    """Yields a client for the fork server, the helper process that starts and kills local worker processes.

    That is the server that `fork_early` started, or else a new one that ends with the `with` block.
    """
    if _forked:
        yield _forked[0]
        return
    process = ChildProcess(__name__)
    try:
        yield ForkServer(process.connection)
    finally:
        process.kill()


def _serve(driver: Connection) -> None:
    """Runs the fork server's main loop, which starts and kills workers on request until the driver ends.

    All remaining workers are then killed. The process must have no other thread, or forking would be unsafe.
    """
    ignore_stop_signals()
    # Some libraries create their cache folders on import, so the server needs its own.
    os.environ.update(CPU_ENVIRONMENT | compile_caches("fork-server"))
    quiet_libraries()
    parent, workers = os.getppid(), _Workers()
    try:
        while os.getppid() == parent:
            if driver.poll(_REAP_SECONDS):
                command, argument = driver.recv()
                driver.send(workers.start(argument, driver) if command == "start" else workers.kill(argument))
            workers.reap()
    except (EOFError, ConnectionError):
        pass
    finally:
        for worker in list(workers.running):
            workers.kill(worker)


class _Workers:
    """The worker processes that the fork server has started.

    Each worker leads a process group, so that killing the group also kills any process that the worker started.
    """

    def __init__(self) -> None:
        self.running: set[int] = set()
        self._exit_codes: dict[int, int] = {}

    def start(self, launch: Launch, driver: Connection) -> int:
        """Receives a listening socket from the driver, forks a worker that serves it, and returns its process id."""
        with socket.socket(fileno=reduction.recv_handle(driver)) as listener:
            _preload(launch.preload or ())

            def work() -> None:
                driver.close()
                _become_a_worker(launch, listener)

            worker = _fork(work)
        self.running.add(worker)
        return worker

    def kill(self, worker: int) -> int:
        """Kills a worker's process group if it is still running, and returns the worker's exit code."""
        if worker in self.running:
            with suppress(ProcessLookupError):
                os.killpg(worker, signal.SIGKILL)
            self._exit_codes[worker] = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
            self.running.remove(worker)
        return self._exit_codes[worker]

    def reap(self) -> None:
        """Finds the workers that have exited, and kills any processes that they left behind.

        A dead worker's forked child would keep its socket open, so the driver would not notice the death.
        """
        for worker in list(self.running):
            if os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.kill(worker)


@cache
def _preload(modules: tuple[str, ...]) -> None:
    """Imports modules in the fork server, so that the workers forked from it have them already.

    An import error is ignored here. The import fails again in the worker, whose error reaches the user.
    """
    if not modules:
        return
    from nemo_ext.compat.megatron_importing import lean_imports

    with suppress(Exception), lean_imports():
        for name in modules:
            importlib.import_module(name)
    gc.freeze()  # otherwise each worker's first garbage collection would copy every shared page


def _fork(main: Callable[[], None]) -> int:
    """Forks a child that runs `main` in a new process group, and returns the child's process id.

    The child exits when `main` ends, and never returns into the parent's code.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        with suppress(OSError):  # the child may have set its process group first
            os.setpgid(child, child)
        return child
    try:
        os.setpgid(0, 0)
        main()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _become_a_worker(launch: Launch, listener: socket.socket) -> NoReturn:
    """Turns a newly forked child into a worker process, with the log, folder and environment that the driver asked for.

    If `launch.preload` is None, the child is replaced by a fresh interpreter. Otherwise it serves calls directly.
    """
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with launch.log.open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.chdir(launch.folder)
    if launch.preload is None:
        listener.set_inheritable(True)
        arguments = [sys.executable, "-m", local_worker.__name__, str(listener.fileno()), str(launch.concurrency)]
        variables = {"PYTHONPATH": os.pathsep.join(launch.path), "PYTHONUNBUFFERED": "1"}
        os.execve(sys.executable, arguments, launch.environment | variables)

    import torch

    sys.stdout = sys.stderr = open(2, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115 - stays open
    sys.path[:] = launch.path
    os.environ.clear()
    os.environ.update(launch.environment)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))  # torch read the variable on import
    local_worker.serve(listener, launch.concurrency)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
