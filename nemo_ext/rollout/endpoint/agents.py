"""Collects a group's episodes by running the user's agent against the chat completions endpoint."""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from nemo_ext.config.rollout import Rollout
from nemo_ext.core.stored import Store
from nemo_ext.data.encoder import Example
from nemo_ext.data.media import MediaReaders
from nemo_ext.envs.agents.function import AgentFailure, AgentFunction
from nemo_ext.envs.agents.pool import AgentPool
from nemo_ext.inference.interface import Inference, Seed
from nemo_ext.rollout.endpoint.episode import AgentEpisode, GroupContext
from nemo_ext.rollout.endpoint.media import MediaCache
from nemo_ext.rollout.endpoint.responses import MODEL
from nemo_ext.rollout.episode import EpisodeSettings
from nemo_ext.system.coroutines import all_of, in_thread

if TYPE_CHECKING:  # so that a run without an agent does not import the web server
    from nemo_ext.rollout.endpoint.server import Endpoint, EpisodeAccess

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Attempt:
    """One call of the user's agent function, with its own API key for the chat endpoint. It implements `Attempt`."""

    access: "EpisodeAccess"
    arguments: dict[str, Any]  # for the agent's function

    @property
    def idle_since(self) -> float | None:
        return self.access.idle_since


class Agents:
    """Runs the user's agent function in worker processes, and returns the episodes that the chat endpoint recorded.

    The worker processes exist only inside a `with` block. The endpoint must be listening before the block is entered.
    """

    def __init__(self, settings: Rollout, endpoint: "Endpoint", readers: MediaReaders, store: Store) -> None:
        self._settings, self._endpoint, self._readers, self._store = settings, endpoint, readers, store
        self._function = AgentFunction(str(settings.agent), settings.agent_options)
        self._has_shown_a_trace = False

    def __enter__(self) -> Self:
        self._pool = AgentPool(self._settings, self._endpoint.base_url)
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    async def play_group(
        self, example: Example, count: int, inference: Inference, seed: Seed, rules: EpisodeSettings
    ) -> list[AgentEpisode]:
        """Runs the agent `count` times concurrently on one example, and returns the episodes.

        An agent's failure is not raised: that episode's `outcome` says what went wrong. An inference engine's error is
        raised.
        """
        shared = GroupContext(inference, rules.chat.with_token_cache(), MediaCache(self._readers, self._store))
        sample = example.sample
        given = {"model": MODEL, "tools": sample.tools, "row": sample.row, "answer": sample.answer}
        if "messages" in self._function.reads:
            given["messages"] = await in_thread(shared.media.prompt_of, example)
        given = {name: value for name, value in given.items() if name in self._function.reads}
        return await all_of(self._play(rules, replace(seed, index=index), shared, given) for index in range(count))

    async def _play(
        self, rules: EpisodeSettings, seed: Seed, shared: GroupContext, given: dict[str, Any]
    ) -> AgentEpisode:
        """Runs the agent for one episode. If its process is lost, the retry gets a new episode and API key."""
        opened: list[EpisodeAccess] = []

        def begin() -> _Attempt:
            if opened:
                opened[-1].close()
            opened.append(access := self._endpoint.open(AgentEpisode(rules, seed, shared)))
            return _Attempt(access, given | {"base_url": access.base_url, "api_key": access.api_key})

        try:
            outcome = await self._pool.play(begin)
        finally:
            if opened:
                opened[-1].close()
        if error := opened[-1].error:
            raise error
        episode = opened[-1].episode
        if not isinstance(outcome, AgentFailure) and not episode.replies:
            outcome = AgentFailure("it returned without having had a reply from the endpoint")
        if isinstance(outcome, AgentFailure) and outcome.trace and not self._has_shown_a_trace:
            log.warning("The agent failed. Further failures are only counted.\n%s", outcome.trace.rstrip())
            self._has_shown_a_trace = True
        episode.outcome = outcome
        return episode
