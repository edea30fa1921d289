"""What has been sampled for the groups in flight.

A checkpoint holds this, and nothing else of their episodes. A resumed run plays them again from the start, and finds
their turns here. So no tool's or environment's state has to be stored.
"""

import logging
from typing import Any

import numpy as np

from nemo_ext.core.trajectory import Completion
from nemo_ext.inference.group_inference import GroupJournal
from nemo_ext.inference.interface import Seed, Turn
from nemo_ext.system.coroutines import in_thread

log = logging.getLogger(__name__)

type _Entry = tuple[int, str, Turn]  # with its group's seed and its fingerprint


class Journal:
    """Groups are known by their seeds."""

    def __init__(self, has_routes: bool) -> None:
        self._has_routes = has_routes
        self._open: dict[int, GroupJournal] = {}
        self._restored: dict[int, GroupJournal] = {}  # and not yet asked for

    def open(self, seed: Seed) -> GroupJournal:
        """A group's own, with any turns that a checkpoint had for it."""
        self._open[seed.value] = self._restored.pop(seed.value, {})
        return self._open[seed.value]

    def close(self, seed: Seed) -> None:
        """The group has been taken for training."""
        del self._open[seed.value]

    def forget_restored_before(self, weight_version: int) -> None:
        """A changed recipe may never ask for a restored group, or may allow it less staleness."""
        for seed, turns in list(self._restored.items()):
            if any(part.weight_version < weight_version for turn in turns.values() for part in turn.parts):
                del self._restored[seed]

    async def state_dict(self) -> dict[str, Any]:
        """As it is at the call, though episodes go on meanwhile."""
        entries = [
            (seed, fingerprint, Turn(list(turn.parts), turn.is_finished))
            for seed, turns in (self._restored | self._open).items()
            for fingerprint, turn in turns.items()
            if turn.parts
        ]
        return await in_thread(_packed, entries) if entries else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Other keys than its own are passed over."""
        if "journal.turns" not in state:
            return
        if ("journal.routes" in state) != self._has_routes:
            log.warning("rollout.replay_routes has changed, so the prompts that were in flight are answered anew")
            return
        for seed, fingerprint, turn in _unpacked(state):
            self._restored.setdefault(seed, {})[fingerprint] = turn


def _packed(entries: list[_Entry]) -> dict[str, Any]:
    """A few long arrays, however many turns there are."""
    parts = [part for *_, turn in entries for part in turn.parts]
    routes = [[each for each in (part.shared_routes, part.routes) if each is not None] for part in parts]
    state = {
        "journal.turns": [
            [seed, fingerprint, turn.is_finished, len(turn.parts)] for seed, fingerprint, turn in entries
        ],
        "journal.lengths": np.array([len(part.token_ids) for part in parts]),
        "journal.weight_versions": np.array([part.weight_version for part in parts]),
        "journal.truncated": np.array([part.truncated for part in parts], bool),
        "journal.token_ids": np.concatenate([part.token_ids for part in parts], dtype=np.int32),
        "journal.logprobs": np.concatenate([part.logprobs for part in parts]),
    }
    if any(routes):
        state["journal.route_lengths"] = np.array([sum(map(len, own)) for own in routes])
        state["journal.routes"] = np.concatenate([each for own in routes for each in own])
    return state


def _unpacked(state: dict[str, Any]) -> list[_Entry]:
    def split(name: str, lengths: str) -> list[np.ndarray]:
        # Copies, so that the last turn to be trained on does not keep the memory of all.
        return [each.copy() for each in np.split(state[f"journal.{name}"], state[f"journal.{lengths}"].cumsum()[:-1])]

    token_ids, logprobs = split("token_ids", "lengths"), split("logprobs", "lengths")
    routes = split("routes", "route_lengths") if "journal.routes" in state else [None] * len(token_ids)
    truncated, versions = state["journal.truncated"].tolist(), state["journal.weight_versions"].tolist()
    columns = zip((ids.astype(np.int64) for ids in token_ids), logprobs, truncated, versions, routes, strict=True)
    parts = (Completion(*values) for values in columns)
    return [
        (seed, fingerprint, Turn([next(parts) for _ in range(count)], is_finished))
        for seed, fingerprint, is_finished, count in state["journal.turns"]
    ]
