"""The interface of a replica, which is one running copy of the inference engine."""

from typing import Protocol

from nemo_ext.inference.engine import Engine
from nemo_ext.runtime.handles import Handle


class Replica(Protocol):
    """One running copy of the inference engine, whose processes can be pinged, killed and restarted."""

    name: str

    @property
    def engine(self) -> Handle[Engine]:
        """The handle through which to call the replica's engine. A restart replaces it, so do not keep it."""

    def is_alive(self) -> bool:
        """Pings all of the replica's processes, and returns whether every one answered. It blocks meanwhile."""

    def kill(self) -> None:
        """Kills the replica's processes, which frees its GPUs even if it is stuck."""

    def restart(self) -> None:
        """Replaces the replica's processes with new ones, and blocks until the engine is ready to receive weights."""
