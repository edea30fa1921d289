"""The code inside a worker process that constructs the worker object, runs calls on it, and writes its log."""

import faulthandler
import importlib
import os
import pickle
import socket
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_ext.core.errors import DiskFull, UserError
from nemo_ext.core.stored import HasBulk
from nemo_ext.system.disk import full_disk_code
from nemo_ext.system.ports import free_port
from nemo_ext.system.processes import keep_signals_blocked
from nemo_ext.system.quiet import quiet_libraries

# The environment variables that set the libraries' cache and lock folders.
_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TILELANG_CACHE_DIR",  # Megatron-Bridge imports flash-linear-attention, which imports TileLang
    "VLLM_CACHE_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
    "MEGATRON_CONFIG_LOCK_DIR",
)


class PeerLost(Exception):
    """Raised in place of an exception that a worker got while communicating with another, which has probably failed."""


class Host:
    """The object in a worker process that constructs the worker and runs the calls that arrive for it.

    Both the local runtime and Ray use it.
    """

    def create(self, path: str, environment: dict[str, str], arguments: bytes, log: Path) -> None:
        """Redirects this process's output to `log`, sets the environment variables, and constructs the worker.

        `path` names the worker's class as `module:Class`, and `arguments` are its pickled arguments. Both are loaded
        last, since torch reads the environment on import.
        """
        if not log.parent.is_dir():
            raise UserError(f"{socket.gethostname()} cannot see {log.parent}; put run.dir on a shared file system")
        self._log = log.open("a")
        for stream in (1, 2):
            os.dup2(self._log.fileno(), stream)
        faulthandler.enable(self._log)
        os.environ.update(compile_caches(log.stem) | environment)
        keep_signals_blocked()
        quiet_libraries()
        module, _, name = path.partition(":")
        self._worker = getattr(importlib.import_module(module), name)(*pickle.loads(arguments))

    def free_port(self, host: str) -> int:
        """Returns a port that is free at the address `host` on this node."""
        return free_port(host)

    def answer(self) -> None:
        """Does nothing. `Actor.ping` calls this method to check that the process is alive."""

    def call(self, method: str, seconds: float, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the named method of the worker object that this process holds, and returns its result. An exception is
        logged and raised again.

        `seconds` is the caller's timeout. If the call takes 90% of it, every thread's stack is written to the log. An
        error from a full disk is raised as DiskFull, and one from communicating with another worker as `PeerLost`.
        """
        # faulthandler's watchdog is a C thread, so it writes the stacks even while a collective holds the GIL.
        faulthandler.dump_traceback_later(0.9 * seconds, file=self._log)
        try:
            return getattr(self._worker, method)(*args, **kwargs)
        except Exception as error:
            with suppress(OSError):  # the log's disk may be full
                traceback.print_exc(file=self._log)
                self._log.flush()
            if code := full_disk_code(error):  # a restart would not help
                raise DiskFull(f"a worker on {socket.gethostname()} cannot {method}: {error}", code) from None
            if _comes_from_a_peer(error):
                raise PeerLost(repr(error)) from None
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()

    def call_and_split(self, parts: int, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs `call` for a method marked `returns_bulk`. Returns the result without its bulk, and then each part."""
        result: HasBulk = self.call(*args, **kwargs)
        rest, bulk = result.split(parts)
        return rest, *bulk


def is_communication_code(path: str) -> bool:
    """Whether a source file is one in which torch, Megatron or a refit sends to other ranks, or waits for them."""
    return any(part in path for part in ("torch/distributed/", "p2p_communication", "transfer/transports.py"))


def _comes_from_a_peer(error: Exception) -> bool:
    """Whether an exception was raised by a connection or a collective, and not by the worker's own computation.

    gloo raises a plain RuntimeError, so the place where it was raised is all that tells it apart.
    """
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    return isinstance(error, ConnectionError) or (isinstance(error, RuntimeError) and is_communication_code(raised_in))


def compile_caches(worker: str) -> dict[str, str]:
    """Returns environment variables that give the named worker its own compilation cache folders on the node's disk.

    Workers that share a cache can corrupt it, and the home folder may be read-only.
    """
    root = Path(tempfile.gettempdir()) / f"nemo-ext-{os.getuid()}" / worker
    return {name: str(root / name.lower()) for name in _CACHES}
