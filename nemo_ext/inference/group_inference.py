"""One group's view of inference. Its turns go to one replica, which has their history cached, and into a journal."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from nemo_ext.core.trajectory import Trajectory
from nemo_ext.inference.engine import Output, Request
from nemo_ext.inference.interface import Sampling, Seed, Turn

type GroupJournal = dict[str, Turn]  # a group's turns, finished or not, by the fingerprint of what was asked

_request_ids = itertools.count()


@dataclass(eq=False)
class PendingTurn:
    """A turn that an episode is waiting for."""

    asked: Request
    turn: Turn
    group: "GroupInference"
    ended: asyncio.Future[None]

    def request(self) -> Request:
        """For the tokens that are still missing."""
        request = self.asked
        for part in self.turn.parts:
            request = request.after(part)
        return request


class GroupInference:
    """An `Inference`. What the journal already holds is not sampled again, which is how a resumed run goes on."""

    def __init__(self, send: Callable[[PendingTurn], None], journal: GroupJournal, is_urgent: bool) -> None:
        self._send, self._journal, self.is_urgent = send, journal, is_urgent
        self.replica_index: int | None = None
        self._prompt_routes: dict[int, np.ndarray] = {}  # by request, for its siblings to share
        self._pending: dict[Turn, PendingTurn] = {}

    async def sample(self, prompt: Trajectory, sampling: Sampling, seed: Seed) -> Turn:
        """As `Inference.sample`."""
        turn = self._journal.setdefault(_fingerprint(prompt, sampling, seed), Turn())
        if turn.is_finished:
            return turn
        ended = asyncio.get_running_loop().create_future()
        if abandoned := self._pending.get(turn):  # by an episode that is now played again
            abandoned.ended = ended
        else:
            request = Request(next(_request_ids), prompt, sampling, seed, prompt.known_routes)
            pending = PendingTurn(request, turn, self, ended)
            self._send(pending)
            self._pending[turn] = pending
        await ended
        return turn

    def record(self, pending: PendingTurn, output: Output) -> None:
        """Adds an engine's new tokens to their turn."""
        # Ray's arrays are views of one buffer, all of which would stay for as long as any of them.
        sent = output.completion
        part = replace(sent, token_ids=sent.token_ids.copy(), logprobs=sent.logprobs.copy())
        if sent.routes is not None:
            routes, shared = sent.routes.copy(), None
            if output.routes_like:
                sibling, places = output.routes_like
                shared = self._prompt_routes[sibling][:places]
            else:
                self._prompt_routes.setdefault(output.request, routes)
            part = replace(part, routes=routes, shared_routes=shared)
        pending.turn.parts.append(part)
        pending.turn.is_finished = output.is_finished
        if output.is_finished:
            self._pending.pop(pending.turn, None)
            if not pending.ended.cancelled():
                pending.ended.set_result(None)


def _fingerprint(prompt: Trajectory, sampling: Sampling, seed: Seed) -> str:
    fingerprint = xxhash.xxh3_128(prompt.token_ids.tobytes())
    fingerprint.update(repr([span.image.key for span in prompt.images]).encode())
    settings = sampling.max_new_tokens, sampling.temperature, sampling.top_p, sampling.top_k, sampling.stop_ids
    fingerprint.update(repr((settings, seed.value, seed.index)).encode())
    fingerprint.update("\0".join(sampling.stop_strings).encode())
    return fingerprint.hexdigest()
