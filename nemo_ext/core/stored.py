"""Large values that may be kept outside the process which passes them on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


class Stored[T](Protocol):
    """Cheap to copy and to send. Only `get` moves the value."""

    def get(self) -> T:
        """The value, fetched first if it is kept elsewhere."""


@dataclass(frozen=True, eq=False)
class InMemory[T]:
    """The value itself, for a runtime without an object store."""

    value: T

    def get(self) -> T:
        return self.value


type Store = Callable[[Any], Stored[Any]]
