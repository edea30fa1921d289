"""Explains a timeout by reading the stack traces that the stuck workers wrote to their logs."""

import re
from collections import defaultdict
from pathlib import Path

from nemo_ext.runtime.host import is_communication_code

_FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')
_WAITING = "waits for the others"


def describe_hang(logs: dict[str, tuple[Path, int]]) -> str:
    """Returns an error message that says where each stuck worker is, with the likely cause of the hang first.

    `logs` maps each unfinished worker's name to the path of its log, and the log's size when the call began.
    """
    places = defaultdict(list)
    for name, (log, start) in logs.items():
        threads = log.read_bytes()[start:].decode(errors="replace").split("Thread 0x")[1:]
        frame = next((_FRAME.search(thread) for thread in threads if "runtime/host.py" in thread), None)
        if frame is None:
            places["does not respond"].append(name)
        elif is_communication_code(frame[1]) or "torch/cuda/" in frame[1]:  # a GPU waits for its collectives
            places[_WAITING].append(name)
        else:
            places[f"is in {frame[3]} ({frame[1]}:{frame[2]})"].append(name)
    # The smallest group comes first, and waiting workers last, since the worker that differs is the likely cause.
    ordered = sorted(places.items(), key=lambda item: (item[0] == _WAITING, len(item[1])))
    clauses = []
    for place, names in ordered:
        who = names[0]
        if len(names) > 1:
            who += f" (like {len(names) - 1} more)"
        clauses.append(f"{who} {place}")
    findings = "; ".join(clauses)
    folder = next(iter(logs.values()))[0].parent
    return f"stuck for longer than faults.timeout_minutes: {findings}. Each worker's stack is in its log, in {folder}"
