"""Binds a process to the CPU cores of its GPU's NUMA node.

Linux gives a thread memory on the node where it runs. A bound trainer rank therefore updates an offloaded optimizer,
and copies weights to and from its GPU, without crossing the link between the sockets. Memory is not bound, so it still
spills to another node once the GPU's own is full.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
# Binding may cost a rank this share of its cores, as when the system reserves a few on one socket. It would cost more
# where some NUMA nodes have no GPU, or where the job was given its cores on another socket.
_CORES_LOST = 0.2


def local_cores(addresses: Sequence[str], allowed: set[int], devices: Path = _PCI_DEVICES) -> list[set[int]] | None:
    """Returns the `allowed` cores near each GPU, given the PCI `addresses` of all the run's GPUs on this machine.

    Returns None if the system does not say which those are, or if binding would leave some GPU too few cores.
    """
    try:
        near = [allowed & _parse_cores((devices / address / "local_cpulist").read_text()) for address in addresses]
    except OSError:
        return None
    fewest = min(len(cores) / near.count(cores) for cores in near)
    return near if fewest >= (1 - _CORES_LOST) * len(allowed) / len(addresses) else None


def bind_to(cores: set[int]) -> None:
    """Restricts all of this process's threads, and those that they start later, to `cores`."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):  # the thread has just ended
            os.sched_setaffinity(int(thread), cores)


def _parse_cores(text: str) -> set[int]:
    """Parses Linux's notation for a list of cores, such as `0-55,112-167`."""
    ranges = (part.split("-") for part in text.strip().split(",") if part)
    return {core for ends in ranges for core in range(int(ends[0]), int(ends[-1]) + 1)}
