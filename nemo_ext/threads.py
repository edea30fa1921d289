"""Work in a thread that does not keep the program from ending."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future


class Task[T](Future[T]):
    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self.set_result(function())
        except BaseException as error:  # sys.exit() too
            self.set_exception(error)

    def interrupt(self) -> None:
        """Ends a loop in Python at once, and a blocking call when it returns. It waits for neither."""
        if not self.done():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
