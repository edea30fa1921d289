"""The program of a process that hosts users' code: it loads the code, and then answers its parent's calls.

The process is set up so that `multiprocessing`, subprocesses and signals work in users' code as in plain Python.
"""

import asyncio
import inspect
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from nemo_ext.core.failures import Failure
from nemo_ext.system import user_code
from nemo_ext.system.child_process import kill_with_descendants
from nemo_ext.system.processes import allow_many_open_files, ignore_stop_signals
from nemo_ext.system.user_process import protocol
from nemo_ext.system.user_process.concurrent_calls import ConcurrentCalls
from nemo_ext.system.user_process.protocol import Call, Expire, Reply, Share, Shared

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class _Parent:
    """The child's end of the socket to its parent."""

    def __init__(self, descriptor: int, marker: str) -> None:
        self._socket, self._marker, self._sending = socket.socket(fileno=descriptor), marker, threading.Lock()
        self.stream = self._socket.makefile("rb")
        # The parent learns of a crash when the socket closes, so no process that users' code starts may hold it open.
        self._socket.set_inheritable(False)
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, descriptor, inheritable=False))
        threading.Thread(target=self._exit_when_orphaned, args=(os.getppid(),), daemon=True).start()

    def send(self, message: object) -> None:
        """Sends a message to the parent. Any thread may call this."""
        encoded = protocol.encode(message)
        with self._sending:
            self._socket.sendall(encoded)

    def requests(self) -> Iterator[Call | Expire]:
        """Yields the parent's requests, with any shared argument filled in, and exits when the parent closes."""
        shared = None
        try:
            while True:
                match message := protocol.read(self.stream):
                    case Share():
                        shared = message.value
                    case Call():
                        arguments = tuple(shared if each is Shared else each for each in message.arguments)
                        yield message._replace(arguments=arguments)
                    case Expire():
                        yield message
        except (EOFError, ConnectionError):
            self.exit()

    def exit(self) -> None:
        """Ends this process at once, with every process that it has started."""
        kill_with_descendants(os.getpid(), self._marker)

    def _exit_when_orphaned(self, parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        self.exit()


def _ignore_stop_signals_here_alone() -> None:
    """Makes this process survive a pre-emption's warning, but leaves the processes that it starts free to be ended.

    A fork would inherit the handlers, and any subprocess would inherit the blocked SIGTERM of a Slurm job. Either would
    make `terminate()` do nothing. The signals are blocked during a fork, since one may be sent right after it.
    """
    ignore_stop_signals()
    ours = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore_defaults() -> None:
        for number, handler in ours.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)


def _answer_serially(parent: _Parent, hosted: Any) -> None:
    """Runs the parent's calls one at a time in the main thread, the only one in which code can set a signal handler.

    The parent ends a call that hangs by killing the process.
    """
    runner = asyncio.Runner()  # one event loop for all calls, since users' code may keep an async client
    for call in parent.requests():
        assert isinstance(call, Call)
        try:
            outcome = getattr(hosted, call.method)(*call.arguments)
            if inspect.iscoroutine(outcome):
                outcome = runner.run(outcome)
        except BaseException as error:  # includes a call of sys.exit()
            outcome = Failure.of(error)
        parent.send(Reply(call.number, outcome))


def main() -> None:
    """Loads the users' code that the parent names, and answers the parent's calls until it closes the socket."""
    _ignore_stop_signals_here_alone()
    allow_many_open_files()
    parent = _Parent(int(sys.argv[1]), sys.argv[2])
    try:
        start = protocol.read(parent.stream)
        try:
            hosted = start.build()
        except Exception as error:
            parent.send(Failure.of(error))
            return
        parent.send(None)
        if start.is_serial:
            _answer_serially(parent, hosted)
        else:
            ConcurrentCalls(hosted, parent.send).serve(parent.requests())
    except (EOFError, ConnectionError):
        parent.exit()


if __name__ == "__main__":
    user_code.tell_spawned_processes_of_files()
    main()
elif __name__ == "__mp_main__":  # the name under which `multiprocessing` imports this module in a process it spawns
    user_code.find_files_of_parent()
