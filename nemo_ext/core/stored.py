"""References to large values, such as pixels, which let a process pass a value on without holding it in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


class Stored[T](Protocol):
    """A reference to a large value that may be held by another process, such as Ray's object store.

    The reference is cheap to copy and to send. Only `get` transfers the value.
    """

    def get(self) -> T:
        """Returns the referenced value, fetching it first if another process holds it."""


@dataclass(frozen=True, eq=False)
class InMemory[T]:
    """A `Stored` reference that simply holds its value, for a runtime without an object store."""

    value: T

    def get(self) -> T:
        return self.value


type Store = Callable[[Any], Stored[Any]]  # puts a value in an object store, and returns a reference to it
