"""Users' code of every kind that misbehaves on request: it does what the text that it is given says.

The processes that host users' code import this module, so it imports little.
"""

import asyncio
import ctypes
import http.client
import json
import multiprocessing
import os
import signal
import subprocess
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from nemo_ext import Outage, QuotaExceeded
from nemo_ext.system.user_process.concurrent_calls import call_user_function

# Each call appends a line to the file that this variable names, so that a test can count and order the calls.
LOG = "UNRULY_LOG"
WAITS = {"slow": 0.2, "second": 1, "hang": 600}


def note(line):
    if LOG in os.environ:
        with open(os.environ[LOG], "a") as file:
            print(line, file=file)


def start_a_daemon():
    """Starts a process that has left the process group, and notes its id."""
    note(f"daemon {subprocess.Popen(['sleep', '600'], start_new_session=True).pid}")


def _begin(text):
    """Does all that `text` asks for except waiting. It is a word, which may be followed by a number to return."""
    word, _, number = text.partition(" ")
    note(f"call {text}")
    if word in ("hang", "crash"):
        start_a_daemon()
    if word == "crash":
        os._exit(1)
    if word == "raise":
        raise ValueError("no good")
    if word == "outage":
        raise Outage("the service is down")
    if word == "quota" and Path(os.environ[LOG]).read_text().count(f"call {text}\n") == 1:
        raise QuotaExceeded(0.2)
    if word == "gil":
        ctypes.PyDLL(None).sleep(600)
    return WAITS.get(word, 0), float(number or 1)


def plain(response: str):
    seconds, value = _begin(response)
    time.sleep(seconds)
    return value


async def coroutine(response: str):
    seconds, value = _begin(response)
    await asyncio.sleep(seconds)
    return value


def ranking(completions):
    """A reward for a whole group: how many of its answers have a lower number."""
    values = [plain(text) for text in completions]
    return [sum(other < value for other in values) for value in values]


def from_the_tool(messages):
    """A reward: the number that the episode's tool returned, or 7 if the policy was shown an error."""
    results = [each["content"] for each in messages if each["role"] == "tool"]
    return 7 if results[0].startswith("Error") else float(results[0])


class Environment:
    """Gives as its reward what `plain` returns for each turn, and ends the episode at any reward but 0."""

    def reset(self, row, images):
        note(f"reset {os.getpid()}")

    def step(self, text):
        return "Go on.", (reward := plain(text)), reward != 0

    def close(self):
        note(f"close {os.getpid()}")


def ask(base_url, api_key, messages):
    """Returns the policy's reply. Raises KeyError if the endpoint refuses."""
    with closing(http.client.HTTPConnection(urlsplit(base_url).netloc)) as connection:
        body = json.dumps({"model": "m", "messages": messages}).encode()
        connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        return json.load(connection.getresponse())["choices"][0]["message"]["content"]


def asking_until_done(base_url, api_key, messages):
    """An agent that asks until the policy says that it is done, which an eighth of all replies do."""
    while zlib.crc32(ascii(ask(base_url, api_key, messages)).encode()) % 8 != 1:
        pass
    return 1


def agent(base_url, api_key, messages):
    """Does what the policy's reply says. For "loop", it asks until the endpoint refuses."""
    while (text := ask(base_url, api_key, messages)) == "loop":
        pass
    return plain(text)


class Hosted:
    """The object that the tests of `UserPool` host."""

    def __init__(self):
        self._executor = ProcessPoolExecutor(1)

    async def in_a_thread(self, text):
        return await call_user_function(lambda: plain(text), False)

    async def in_asyncios_thread(self, seconds):
        return await asyncio.to_thread(time.sleep, seconds) or "slept"

    async def in_the_shared_executor(self, seconds):
        return await asyncio.wrap_future(self._executor.submit(time.sleep, seconds)) or "slept"

    async def blocking(self, seconds):
        time.sleep(seconds)
        return seconds

    async def spinning(self, swallows):
        while True:
            try:
                time.sleep(600)
            except BaseException:
                if not swallows:
                    raise

    async def waiting(self, seconds):
        await asyncio.sleep(seconds)
        return os.getpid()

    async def with_subprocesses(self, how):
        command = f"echo child $$ >> {os.environ[LOG]}; exec sleep 600"
        if how == "asyncio":
            await (await asyncio.create_subprocess_shell(command)).wait()
        start = {
            "subprocess": lambda: subprocess.run(
                ["sh", "-c", f"({command.replace('$$', '$BASHPID')}); true"], executable="bash"
            ),
            "system": lambda: os.system(command),
            "multiprocessing": lambda: _joined(
                multiprocessing.Process(target=os.execlp, args=("sh", "sh", "-c", command))
            ),
        }
        await call_user_function(start[how], False)

    async def system(self, command):
        return os.system(command)

    def terminating(self):
        """Returns the exit statuses of a fork and a subprocess that are sent SIGTERM as soon as they have started."""
        fork, child = multiprocessing.Process(target=time.sleep, args=(600,)), subprocess.Popen(["sleep", "600"])
        fork.start()
        fork.terminate()
        child.terminate()
        os.kill(os.getpid(), signal.SIGTERM)  # a pre-emption's warning, which this process itself survives
        return _joined(fork).exitcode, child.wait()

    def alarmed(self):
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            time.sleep(600)
        except ZeroDivisionError:
            return asyncio.run(asyncio.sleep(0, "woken"))

    def crashing_beside_a_fork(self):
        multiprocessing.Process(target=time.sleep, args=(600,)).start()
        os._exit(1)


def _joined(process):
    if process.pid is None:
        process.start()
    process.join()
    return process
