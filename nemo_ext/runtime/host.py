"""The inside of a worker's process: it makes the worker, runs its calls, and writes its log."""

import faulthandler
import importlib
import os
import pickle
import socket
import tempfile
import traceback
from pathlib import Path
from typing import Any

from nemo_ext.core.errors import RunError, UserError
from nemo_ext.system.atomic import is_a_full_disk
from nemo_ext.system.ports import free_port
from nemo_ext.system.processes import keep_signals_blocked
from nemo_ext.system.quiet import quiet_libraries

_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TILELANG_CACHE_DIR",  # flash-linear-attention imports it, and Megatron-Bridge imports that
    "VLLM_CACHE_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
    "MEGATRON_CONFIG_LOCK_DIR",
)


class Host:
    """The object that holds one worker, under either runtime."""

    def create(self, path: str, environment: dict[str, str], arguments: bytes, log: Path) -> None:
        """Makes the worker. Its module and arguments are loaded last, since torch reads the environment on import."""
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
        """A port that is free on this node."""
        return free_port(host)

    def answer(self) -> None:
        """Shows that the process lives."""

    def call(self, method: str, seconds: float, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a method of the worker. If that takes nearly `seconds`, every thread's stack goes to the log."""
        # A watchdog thread in C, so it writes the stacks even while a collective holds the interpreter.
        faulthandler.dump_traceback_later(0.9 * seconds, file=self._log)
        try:
            return getattr(self._worker, method)(*args, **kwargs)
        except Exception as error:
            if is_a_full_disk(error):  # a restart would not help, and the log may be on that disk
                raise RunError(f"a worker cannot {method}: {error}") from None
            traceback.print_exc(file=self._log)
            self._log.flush()
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()


def compile_caches(worker: str) -> dict[str, str]:
    """Cache folders for this worker alone, on the node's own disk.

    Shared caches corrupt each other, and the home folder may be read-only.
    """
    root = Path(tempfile.gettempdir()) / f"nemo-ext-{os.getuid()}" / worker
    return {name: str(root / name.lower()) for name in _CACHES}
