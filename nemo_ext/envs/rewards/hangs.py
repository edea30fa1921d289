"""Detects a reward function that times out on every response, so that its remaining calls can be skipped.

Waiting for each of those timeouts would take hours. A function that hangs on only a few responses is still called.
"""

import threading
from collections import defaultdict

_MAX_CONSECUTIVE_TIMEOUTS = 4  # consecutive timeouts after which a function's calls are skipped

type _Key = tuple[int, str | None]


class TimeoutTracker:
    """Counts each reward function's consecutive timeouts, to decide when to stop calling the function.

    A function is identified by its index in the recipe. The threads that drive the reward processes share one instance.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._have_replied: set[int] = set()
        self._streaks: dict[_Key, list[object]] = defaultdict(list)  # the group of each consecutive timeout

    def replied(self, function: int, source: str) -> None:
        """Records that a call of a reward function did not time out, which resets its count for this data source."""
        with self._lock:
            self._have_replied.add(function)
            self._streaks.pop((function, source), None)

    def timed_out(self, function: int, source: str, group: object) -> None:
        """Records that a call of a reward function timed out. `group` identifies the group that was being scored."""
        with self._lock:
            self._streaks[self._key(function, source)].append(group)

    def should_skip_calls(self, function: int, source: str, group: object) -> bool:
        """Whether a reward function has timed out so often in a row that its calls for this group should be skipped.

        All the responses to one prompt may hang a function that otherwise works. So if the timeouts all came from one
        group, a second group is still tried.
        """
        with self._lock:
            groups = self._streaks.get(self._key(function, source), [])
            return len(groups) >= _MAX_CONSECUTIVE_TIMEOUTS and (group in groups or len(set(groups)) > 1)

    def forget(self) -> None:
        """Clears all the counts of timeouts, so that reward functions which were being skipped are called again."""
        with self._lock:
            self._streaks.clear()

    def _key(self, function: int, source: str) -> _Key:
        """Returns the key for counting a reward function's timeouts: the function and, once it has replied, the data
        source.

        A function that has replied before can work, so perhaps only the server that it uses for one source is down.
        """
        return function, source if function in self._have_replied else None
