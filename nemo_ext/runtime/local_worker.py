"""The main program of a local worker process, which accepts calls on a Unix socket and runs them on its worker."""

import os
import pickle
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

import cloudpickle

from nemo_ext.core.errors import RunError, UserError
from nemo_ext.runtime.channel import Channel
from nemo_ext.runtime.host import Host, PeerLost
from nemo_ext.system.processes import ignore_stop_signals


class Reply(NamedTuple):
    """A local worker's reply to one call.

    `kind` says what `value` is: the return value for `result`, a UserError or RunError to raise again for `error`, and
    otherwise the text of an exception. `lost a peer` means that it came from communicating with another worker.
    """

    kind: Literal["result", "error", "lost a peer", "failure"]
    value: Any


def serve(listener: socket.socket, concurrency: int) -> NoReturn:
    """Accepts calls on the `listener` socket and runs them, until the process is killed.

    With a `concurrency` of 1, calls run in the main thread, in the order of their arrival. Otherwise they run in a pool
    of that many threads.
    """
    ignore_stop_signals()
    listener.set_inheritable(False)
    waiting: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
    threading.Thread(target=_accept, args=(listener, Host(), waiting), daemon=True).start()
    threads = ThreadPoolExecutor(concurrency)
    while True:
        if concurrency == 1:
            waiting.get()()
        else:
            threads.submit(waiting.get())


def _accept(listener: socket.socket, host: Host, waiting: queue.SimpleQueue) -> None:
    """Accepts a connection from each process that has a handle for this worker, and starts a thread to read from it.

    Those processes are the driver, and perhaps another worker.
    """
    while True:
        channel = Channel(listener.accept()[0])
        threading.Thread(target=_receive, args=(channel, host, waiting), daemon=True).start()


def _receive(channel: Channel, host: Host, waiting: queue.SimpleQueue) -> None:
    """Queues each remote call to this worker process that arrives on `channel`, until the connection ends."""
    with suppress(EOFError, OSError):
        while True:
            waiting.put(partial(_run_call, channel, host, *channel.receive()))


def _run_call(channel: Channel, host: Host, number: int, request: bytes) -> None:
    """Runs one pickled remote call in this worker process, and sends its result or error back under `number`."""
    try:
        method, args, kwargs = pickle.loads(request)
        reply = cloudpickle.dumps(Reply("result", getattr(host, method)(*args, **kwargs)))
    except (UserError, RunError) as error:
        reply = cloudpickle.dumps(Reply("error", error))
    except PeerLost as error:
        reply = cloudpickle.dumps(Reply("lost a peer", str(error)))
    except Exception as error:
        with suppress(OSError):  # the log's disk may be full
            traceback.print_exc()
        reply = cloudpickle.dumps(Reply("failure", repr(error)))
    except BaseException:  # such as sys.exit(), which in a thread would leave the caller waiting
        traceback.print_exc()
        os._exit(1)
    with suppress(OSError):  # the caller has gone
        channel.send(number, reply)


if __name__ == "__main__":
    # This module imports itself by name, because the driver could not unpickle a `__main__.Reply`.
    from nemo_ext.runtime import local_worker

    local_worker.serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
