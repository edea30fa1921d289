"""The fork server: the parent of the local runtime's workers.

Importing torch, transformers and Megatron takes most of a small run's time. The server imports them once, and forks a
worker in milliseconds. The driver could not do that itself: a fork is safe only before threads and CUDA have started.
The server also kills the workers when the driver ends, however it ends.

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

# What the driver, the ranks and the engines all import.
_COMMON_MODULES = ("transformers.modeling_utils", "transformers.processing_utils")
CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}
_REAP_SECONDS = 0.2


@dataclass(frozen=True)
class Launch:
    """A worker to start. The server may be older than the driver's present folder, path and environment."""

    environment: dict[str, str]
    concurrency: int
    log: Path
    preload: tuple[str, ...] | None  # modules to import before the fork; None spawns a fresh interpreter
    folder: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))


class ForkServer:
    """The driver's handle on the server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._thread = WorkerThread()  # a thread that Ctrl-C cannot interrupt between a request and its reply

    def start(self, launch: Launch, listener: socket.socket) -> int:
        """Starts a worker that takes calls on the listener, and returns its process id."""
        return self._ask("start", launch, listener)

    def kill(self, worker: int) -> int:
        """Kills a worker's process group, and returns its exit code: negative for a signal, as in `subprocess`."""
        return self._ask("kill", worker)

    def _ask(self, command: str, argument: Any, listener: socket.socket | None = None) -> Any:
        return self._thread.submit(partial(self._exchange, command, argument, listener)).result()

    def _exchange(self, command: str, argument: Any, listener: socket.socket | None) -> Any:
        try:
            self._connection.send((command, argument))
            if listener:
                reduction.send_handle(self._connection, listener.fileno(), None)
            return self._connection.recv()
        except (EOFError, OSError):
            raise WorkerFailure("the process that starts local workers has died") from None


_forked: list[ForkServer] = []  # the one that `fork_early` made, which serves all of this process's runs


def fork_early() -> None:
    """Forks the server from this process, so that the two import torch and transformers only once between them.

    For the start of a program, before it has computed anything or started a thread. Without this call each run spawns
    a server, and so does a machine with GPUs, where a mere import may start CUDA.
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
    """The server that `fork_early` made, or else a new one for the length of the block."""
    if _forked:
        yield _forked[0]
        return
    process = ChildProcess(__name__)
    try:
        yield ForkServer(process.connection)
    finally:
        process.kill()


def _serve(driver: Connection) -> None:
    """The server's loop. No thread may run beside it."""
    ignore_stop_signals()
    os.environ.update(CPU_ENVIRONMENT | compile_caches("fork-server"))  # some libraries make theirs on import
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
    """The server's children. Each leads a process group, which holds whatever it has started."""

    def __init__(self) -> None:
        self.running: set[int] = set()
        self._exit_codes: dict[int, int] = {}

    def start(self, launch: Launch, driver: Connection) -> int:
        with socket.socket(fileno=reduction.recv_handle(driver)) as listener:
            _preload(launch.preload or ())

            def work() -> None:
                driver.close()
                _become_a_worker(launch, listener)

            worker = _fork(work)
        self.running.add(worker)
        return worker

    def kill(self, worker: int) -> int:
        if worker in self.running:
            with suppress(ProcessLookupError):
                os.killpg(worker, signal.SIGKILL)
            self._exit_codes[worker] = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
            self.running.remove(worker)
        return self._exit_codes[worker]

    def reap(self) -> None:
        """Kills what dead workers have left. A forked child would keep the socket open, and so hide the death."""
        for worker in list(self.running):
            if os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.kill(worker)


@cache
def _preload(modules: tuple[str, ...]) -> None:
    """Imports the modules. One that fails will fail again in the worker, whose error reaches the user."""
    if not modules:
        return
    from nemo_ext.compat.megatron_importing import lean_imports

    with suppress(Exception), lean_imports():
        for name in modules:
            importlib.import_module(name)
    gc.freeze()  # or each worker's first collection would copy every page


def _fork(main: Callable[[], None]) -> int:
    """Runs `main` in a child that leads a new process group, and never returns into the parent's code."""
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        with suppress(OSError):  # the child may have done so first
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

    sys.stdout = sys.stderr = open(2, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115 - for life
    sys.path[:] = launch.path
    os.environ.clear()
    os.environ.update(launch.environment)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))  # torch read the variable on import
    local_worker.serve(listener, launch.concurrency)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
