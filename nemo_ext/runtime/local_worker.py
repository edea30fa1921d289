"""The program of a local worker: it takes calls on a Unix socket, and runs them on its `Host`."""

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
from nemo_ext.runtime.host import Host
from nemo_ext.system.processes import ignore_stop_signals


class Reply(NamedTuple):
    """How a call ended: with its result, with one of our own errors, or with the text of any other exception."""

    kind: Literal["result", "error", "failure"]
    value: Any


def serve(listener: socket.socket, concurrency: int) -> NoReturn:
    """Answers calls until the process is killed. One at a time, they run in the main thread, in their order."""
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
    """Takes a connection from each process that holds a handle: the driver, and perhaps another worker."""
    while True:
        channel = Channel(listener.accept()[0])
        threading.Thread(target=_receive, args=(channel, host, waiting), daemon=True).start()


def _receive(channel: Channel, host: Host, waiting: queue.SimpleQueue) -> None:
    with suppress(EOFError, OSError):
        while True:
            waiting.put(partial(_answer, channel, host, *channel.receive()))


def _answer(channel: Channel, host: Host, number: int, request: bytes) -> None:
    try:
        method, args, kwargs = pickle.loads(request)
        reply = cloudpickle.dumps(Reply("result", getattr(host, method)(*args, **kwargs)))
    except (UserError, RunError) as error:
        reply = cloudpickle.dumps(Reply("error", error))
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
    # Imported by its name, since the driver could not unpickle a `__main__.Reply`.
    from nemo_ext.runtime import local_worker

    local_worker.serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
