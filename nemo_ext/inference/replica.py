"""A replica is one running copy of the engine."""

from typing import Protocol

from nemo_ext.inference.engine import Engine
from nemo_ext.runtime.handles import Handle


class Replica(Protocol):
    """Its processes, which can be replaced."""

    name: str

    @property
    def engine(self) -> Handle[Engine]:
        """A restart makes a new one."""

    def is_alive(self) -> bool:
        """Blocks until all of its processes have answered."""

    def kill(self) -> None:
        """Frees its GPUs, even if it is stuck."""

    def restart(self) -> None:
        """Blocks until it can take weights."""
