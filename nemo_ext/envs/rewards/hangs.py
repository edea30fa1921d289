"""Tells a reward that hangs on a few answers from one that hangs on all, which would take hours to wait out."""

import threading
from collections import defaultdict

_IN_A_ROW = 4  # time-outs with no reply between them

type _Key = tuple[int, str | None]


class Hangs:
    """Shared by the threads that drive the reward processes. Functions are known by their place in the recipe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._have_replied: set[int] = set()
        self._streaks: dict[_Key, list[object]] = defaultdict(list)  # the group of each time-out

    def replied(self, function: int, source: str) -> None:
        """Records a call that came back in time."""
        with self._lock:
            self._have_replied.add(function)
            self._streaks.pop((function, source), None)

    def timed_out(self, function: int, source: str, group: object) -> None:
        """Records a call that did not."""
        with self._lock:
            self._streaks[self._key(function, source)].append(group)

    def is_hopeless(self, function: int, source: str, group: object) -> bool:
        """One prompt's answers may all hang a sound function, so another group always gets a try."""
        with self._lock:
            groups = self._streaks.get(self._key(function, source), [])
            return len(groups) >= _IN_A_ROW and (group in groups or len(set(groups)) > 1)

    def forget(self) -> None:
        """Gives every function a new chance."""
        with self._lock:
            self._streaks.clear()

    def _key(self, function: int, source: str) -> _Key:
        """Once a function has replied, it may be only one source's judge that is down."""
        return function, source if function in self._have_replied else None
