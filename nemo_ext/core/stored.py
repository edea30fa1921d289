"""References to large values, such as pixels, which let a process pass a value on without holding it in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self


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


class HasBulk(Protocol):
    """A worker's result whose large arrays, its bulk, the caller only passes on to other workers.

    A runtime with an object store leaves the bulk on the worker's node. See `returns_bulk` in `runtime/handles.py`.
    """

    def split(self, parts: int) -> tuple[Self, list[Any]]:
        """Returns the result without its bulk, and the bulk as `parts` values. It is called in the worker."""

    def referring_to(self, bulk: Sequence[Stored[Any]]) -> Self:
        """Returns the result with references in place of the bulk that `split` took. It is called in the caller."""


type Store = Callable[[Any], Stored[Any]]  # puts a value in an object store, and returns a reference to it
