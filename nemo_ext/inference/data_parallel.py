"""Data-parallel attention: presents several vLLM engines as one inference engine.

Each engine has its own attention weights and KV cache. The experts are split between the engines.
"""

import zlib
from collections.abc import Sequence

from nemo_ext.inference.engine import REPORT_SECONDS, Engine, Progress, Request, Usage
from nemo_ext.runtime.handles import Call, Handle, results
from nemo_ext.transfer.blocks import NeededBlock
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.reading import BlockReader


class DataParallelEngine(Engine):
    """An inference engine that forwards each call to several data-parallel vLLM engines, and merges their replies.

    Every engine gets every call, even if it has no requests, since the engines exchange tokens in every layer.
    """

    def __init__(self, engines: Sequence[Handle[Engine]]) -> None:
        self._engines = engines
        self._engine_of_prompt: dict[int, int] = {}  # engine index, by a hash of the prompt
        self._open: dict[int, int] = {}  # the engine index of each unfinished request, by request id

    def advance(self, requests: Sequence[Request], seconds: float = REPORT_SECONDS) -> Progress:
        """Distributes the requests between the engines, decodes on all of them, and returns their merged report.

        A new prompt goes to the engine with the fewest open requests. Its other answers and later turns go to the same
        engine, which has the prompt cached.
        """
        shares: list[list[Request]] = [[] for _ in self._engines]
        for request in requests:
            self._open[request.id] = index = self._engine_for(request)
            shares[index].append(request)
        pairs = zip(self._engines, shares, strict=True)
        return self._merge_reports([engine.submit(Engine.advance, share, seconds) for engine, share in pairs])

    def pause(self) -> Progress:
        return self._merge_reports([engine.submit(Engine.pause) for engine in self._engines])

    def commit(self, weight_version: int) -> None:
        """Records the new weight version on every engine, and forgets which engine served each prompt.

        New weights empty the engines' caches, so a prompt may then go to any engine.
        """
        self._engine_of_prompt.clear()
        results([engine.submit(Engine.commit, weight_version) for engine in self._engines])

    def set_up_routes(self, experts: int) -> None:
        results([engine.submit(Engine.set_up_routes, experts) for engine in self._engines])

    def needed_weights(self) -> list[list[NeededBlock]]:
        """Returns the slices of the weight tensors that each rank needs, listing the ranks engine by engine."""
        by_engine = results([engine.submit(Engine.needed_weights) for engine in self._engines])
        return [needed_blocks for ranks in by_engine for needed_blocks in ranks]

    def connect(self, connection: Connection, first_rank: int) -> None:
        shared, ranks = self._engines[0].share(connection), connection.shards // len(self._engines)
        calls = []
        for number, engine in enumerate(self._engines):
            calls.append(engine.submit(Engine.connect, shared, first_rank + number * ranks))
        results(calls)

    def receive_weights(self, only_changes: bool) -> list[int]:
        by_engine = results([engine.submit(Engine.receive_weights, only_changes) for engine in self._engines])
        return [size for ranks in by_engine for size in ranks]

    def read_weights(self, reader: BlockReader) -> None:
        results([engine.submit(Engine.read_weights, reader) for engine in self._engines])

    def sleep(self) -> None:
        results([engine.submit(Engine.sleep) for engine in self._engines])

    def wake_up(self, part: str) -> None:
        results([engine.submit(Engine.wake_up, part) for engine in self._engines])

    def _engine_for(self, request: Request) -> int:
        """Returns the index of the engine for a request: the one that has its prompt, or else the least loaded."""
        group = _hash_of_first_prompt(request)
        if group not in self._engine_of_prompt:
            self._engine_of_prompt[group] = min(range(len(self._engines)), key=list(self._open.values()).count)
        return self._engine_of_prompt[group]

    def _merge_reports(self, calls: Sequence[Call[Progress]]) -> Progress:
        """Waits for every engine's report, merges the reports into one, and forgets the finished requests."""
        outputs, usage, reports = [], Usage(), results(calls)
        for progress in reports:
            outputs += progress.outputs
            usage.add(progress.usage)
        usage.iterations = reports[0].usage.iterations  # the engines run every iteration together
        for output in outputs:
            if output.is_finished:
                del self._open[output.request]
        return Progress(outputs, usage)


def _hash_of_first_prompt(request: Request) -> int:
    """Hashes the tokens and images of a request's prompt up to its first sampled token.

    The hash is therefore the same for every turn of every episode that began with the same prompt.
    """
    prompt = request.prompt
    length = int(prompt.is_target.argmax()) or len(prompt)
    pictures = "".join(span.image.key for span in prompt.images if span.start < length)
    return zlib.crc32(prompt.token_ids[:length].tobytes() + pictures.encode())
