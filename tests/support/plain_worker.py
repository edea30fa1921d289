"""A simple worker class for tests of the local and Ray runtimes, which imports no large library."""

import os
import threading
import time

from nemo_ext.runtime.handles import results


class PlainWorker:
    def __init__(self):
        self._kept, self._meeting = [], threading.Barrier(2)

    def keep(self, value):
        self._kept.append(value)
        return self._kept

    def variable(self, name):
        return os.environ[name]

    def pid(self):
        return os.getpid()

    def pid_of(self, other):
        return results([other.submit(PlainWorker.pid)])[0]

    def meet(self):
        return self._meeting.wait(10)

    def fail(self, error):
        raise error

    def lock(self):
        return threading.Lock()

    def sleep(self):
        time.sleep(600)

    def fork(self):
        if child := os.fork():
            return child
        time.sleep(600)
        os._exit(0)
