"""A replica of several vLLM engines, each with its own attention and cache, which share the experts between them."""

import zlib
from collections.abc import Sequence

from nemo_ext.inference.engine import REPORT_SECONDS, Engine, Progress, Request, Usage
from nemo_ext.runtime.handles import Call, Handle, results
from nemo_ext.transfer.blocks import NeededBlock
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.reading import BlockReader


class DataParallelEngine(Engine):
    """An engine that passes each call on to all of its vLLM engines, since they exchange tokens in every layer."""

    def __init__(self, parts: Sequence[Handle[Engine]]) -> None:
        self._parts = parts
        self._part_of_group: dict[int, int] = {}  # by a hash of the prompt
        self._open: dict[int, int] = {}  # each request's part

    def advance(self, requests: Sequence[Request], seconds: float = REPORT_SECONDS) -> Progress:
        """A new prompt goes to the part with the fewest answers, and its later turns return there."""
        shares: list[list[Request]] = [[] for _ in self._parts]
        for request in requests:
            self._open[request.id] = part = self._part_for(request)
            shares[part].append(request)
        pairs = zip(self._parts, shares, strict=True)
        return self._joined([part.submit(Engine.advance, share, seconds) for part, share in pairs])

    def pause(self) -> Progress:
        return self._joined([part.submit(Engine.pause) for part in self._parts])

    def commit(self, weight_version: int) -> None:
        """Commits on every engine, and forgets which engine each group was on, since their caches are now empty."""
        self._part_of_group.clear()
        results([part.submit(Engine.commit, weight_version) for part in self._parts])

    def needed_weights(self) -> list[list[NeededBlock]]:
        """Those of each part's ranks in turn."""
        by_part = results([part.submit(Engine.needed_weights) for part in self._parts])
        return [needed_blocks for ranks in by_part for needed_blocks in ranks]

    def connect(self, connection: Connection, first_rank: int) -> None:
        shared, ranks = self._parts[0].share(connection), connection.shards // len(self._parts)
        calls = []
        for number, part in enumerate(self._parts):
            calls.append(part.submit(Engine.connect, shared, first_rank + number * ranks))
        results(calls)

    def receive_weights(self, only_changes: bool) -> list[int]:
        by_part = results([part.submit(Engine.receive_weights, only_changes) for part in self._parts])
        return [size for ranks in by_part for size in ranks]

    def read_weights(self, reader: BlockReader) -> None:
        results([part.submit(Engine.read_weights, reader) for part in self._parts])

    def sleep(self) -> None:
        results([part.submit(Engine.sleep) for part in self._parts])

    def wake_up(self, part: str) -> None:
        results([engine.submit(Engine.wake_up, part) for engine in self._parts])

    def _part_for(self, request: Request) -> int:
        group = _hash_of_first_prompt(request)
        if group not in self._part_of_group:
            self._part_of_group[group] = min(range(len(self._parts)), key=list(self._open.values()).count)
        return self._part_of_group[group]

    def _joined(self, calls: Sequence[Call[Progress]]) -> Progress:
        outputs, usage, reports = [], Usage(), results(calls)
        for progress in reports:
            outputs += progress.outputs
            usage.add(progress.usage)
        usage.iterations = reports[0].usage.iterations  # they take each one together
        for output in outputs:
            if output.is_finished:
                del self._open[output.request]
        return Progress(outputs, usage)


def _hash_of_first_prompt(request: Request) -> int:
    """The same for every turn of a group's episodes."""
    prompt = request.prompt
    length = int(prompt.is_target.argmax()) or len(prompt)
    pictures = "".join(span.image.key for span in prompt.images if span.start < length)
    return zlib.crc32(prompt.token_ids[:length].tobytes() + pictures.encode())
