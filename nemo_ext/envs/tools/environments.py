"""The two kinds of `Environment`, which replies to each of the policy's turns in a multi-turn episode.

One runs the recipe's tools, and the other steps a user's environment.
"""

import asyncio
import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace

from nemo_ext.core.errors import UserError
from nemo_ext.core.failures import CodeCall, Failure, Kind
from nemo_ext.data.sample import Sample
from nemo_ext.envs.guard import CallGuard
from nemo_ext.envs.tools import user_environment
from nemo_ext.envs.tools.builtin import ocr, rewatch, terminate
from nemo_ext.envs.tools.dialects import Call
from nemo_ext.envs.tools.function import VIDEO_INDEX_ARGUMENT, Tool
from nemo_ext.envs.tools.interface import CallRecord, Content, Environment, EpisodeLost, StepResult, ToolFailure
from nemo_ext.envs.tools.pictures import ObservationMedia, PictureSource, StoredMedia, StoredPicture, StoredVideo
from nemo_ext.envs.tools.pool import Runner, ToolPool
from nemo_ext.envs.tools.runner import Outcome, Result, ToolRunner
from nemo_ext.envs.tools.sessions import Lost
from nemo_ext.envs.tools.toolbox import Toolbox
from nemo_ext.runtime.handles import result_of

_session_numbers = itertools.count()
_POLL_SECONDS = 0.25


class EnvironmentFactory:
    """Provides each episode with its `Environment`, which runs either the recipe's tools or the user's environment."""

    def __init__(self, toolbox: Toolbox, pool: ToolPool) -> None:
        self.pool, self._settings = pool, toolbox.settings
        self._tools = ToolEnvironment(toolbox, pool)
        self._guard = CallGuard("the environment", self._settings.concurrency)
        self._sessions = asyncio.Semaphore(self._settings.max_environments)
        self.names = toolbox.names or [user_environment.NAME]  # the names under which metrics count calls

    def for_episode(self, sample: Sample, videos: Sequence[StoredVideo] = ()) -> Environment:
        """Returns the environment for a new episode on `sample`, whose prompt has the given videos."""
        if self._settings.environment:
            return UserEnvironment(sample, self.pool, self._guard, self._sessions, self._settings.spread)
        return self._tools.for_row(sample, videos)


class ToolEnvironment:
    """The `Environment` that parses the tool calls in each turn, runs them, and returns the results as observations.

    The episode ends with a turn that makes no call, or with a call of `terminate`. Calls in the reasoning are ignored.
    """

    def __init__(self, toolbox: Toolbox, pool: ToolPool) -> None:
        self._toolbox, self._dialect, self._pool = toolbox, toolbox.dialect, pool
        self.role = self._dialect.role
        self._guards = {name: CallGuard(f"the tool {name}", self._slots(name)) for name in toolbox.names}
        self._videos: Sequence[StoredVideo] = ()
        self._source, self._prompt_id = "", ""

    def for_row(self, sample: Sample, videos: Sequence[StoredVideo]) -> "ToolEnvironment":
        """Returns a copy for an episode on this row, with its videos. The copy shares this one's limits on calls."""
        other = copy.copy(self)
        other._source, other._prompt_id, other._videos = sample.source, sample.id, videos
        return other

    async def step(self, text: str, pictures: Sequence[PictureSource], is_last_turn: bool) -> StepResult:
        # A call that is only drafted inside the reasoning is not run.
        reply = text.rpartition("</think>")[2].rpartition("</thinking>")[2]
        calls = [] if "<think>" in reply or "<thinking>" in reply else self._dialect.calls(reply)
        result, shown = StepResult(is_done=not calls), len(pictures)
        for call in calls:
            record = CallRecord(None)
            try:
                if isinstance(call, ToolFailure):
                    raise call
                tool = self._toolbox.find(call.name)
                record.name, record.arguments = tool.name, call.arguments
                if tool.function is terminate:
                    answer = tool(self._dialect.arguments(call, tool)[0], None)
                    return StepResult(calls=[*result.calls, record], is_done=True, answer=answer)
                if is_last_turn:
                    continue  # its result would never be read
                content = _content_of(await self._run(tool, call, pictures), self._guards[tool.name], result)
                result.observations.append(self._dialect.observation(content, shown, call.name))
                shown += sum(isinstance(part, ObservationMedia) and part.picture is not None for part in content)
            except ToolFailure as failure:
                record.failure = failure.kind
                result.observations.append(self.refusal(str(failure)))
            result.calls.append(record)
            if record.failure == "outage":  # the episode will be left out, so more turns would be wasted
                return replace(result, is_done=True)
        return result

    def refusal(self, reason: str) -> Content:
        return self._dialect.observation([f"Error: {reason}"], 0)

    async def close(self) -> None:
        """Does nothing, because this environment keeps no state for an episode."""

    async def _run(self, tool: Tool, call: Call, pictures: Sequence[PictureSource]) -> Result:
        """Finds the image or video that a call refers to, and runs the tool within its concurrency limit."""
        arguments, which = self._dialect.arguments(call, tool)
        if tool.picture_parameter and which >= len(pictures):
            raise ToolFailure("bad_arguments", f"there is no {self._dialect.picture_name(which)}")
        video = self._video(arguments.pop(VIDEO_INDEX_ARGUMENT, 0)) if tool.video_parameter else None

        async def attempt() -> Result:
            media = await _store_picture(pictures[which]) if tool.picture_parameter else video
            if isinstance(media, Failure):
                return media
            outcome = await self._call(tool, Call(tool.name, arguments), media)
            if isinstance(outcome, ToolFailure) and outcome.kind == "exception":  # the tool server's report of an error
                return Failure(Kind.ERROR, str(outcome))
            return outcome

        return await self._guards[tool.name].run(attempt, self._source, self._prompt_id)

    def _video(self, which: object) -> StoredVideo:
        """Returns the prompt's video with the index that the policy gave. Raises `ToolFailure` if there is none."""
        for number, video in enumerate(self._videos):
            if which in (number, str(number)):
                return video
        raise ToolFailure("bad_arguments", f"there is no video with {VIDEO_INDEX_ARGUMENT} {which!s:.20}")

    async def _call(self, tool: Tool, call: Call, picture: StoredMedia | None) -> Result:
        """Runs a tool call in the driver or in a tool worker process, depending on the tool. Fast tools are batched."""
        settings = self._toolbox.settings
        if tool.name in self._toolbox.user_tool_paths:
            return await self._pool.call(call, picture, may_spread=settings.spread)
        if tool.name in settings.server_tools:  # these only wait, and other nodes may not reach the server
            return await self._pool.call(call, picture, may_spread=False)
        if tool.function in (ocr, rewatch):
            return await self._pool.call(call, picture, may_spread=True)
        return await self._pool.call_batched(call, picture)

    def _slots(self, name: str) -> int:
        """Returns how many calls of the named tool may run at once."""
        settings = self._toolbox.settings
        if name in settings.server_tools:
            return min(settings.concurrency, settings.server_concurrency)
        if self._toolbox.find(name).function in (ocr, rewatch):
            return min(settings.concurrency, self._pool.cores)
        if name in self._toolbox.user_tool_paths:
            return settings.concurrency
        return settings.concurrency * self._pool.workers


class UserEnvironment:
    """The driver's proxy for one episode of a user's environment.

    The first step picks a `ToolRunner`, in the driver or in a tool worker. A child process of that runner holds the
    environment's instance, so every later step goes to it.
    """

    role = "user"

    def __init__(
        self, sample: Sample, pool: ToolPool, guard: CallGuard, sessions: asyncio.Semaphore, may_spread: bool
    ) -> None:
        self._sample, self._pool, self._guard, self._may_spread = sample, pool, guard, may_spread
        self._sessions, self._session = sessions, next(_session_numbers)
        self._runner: Runner | None = None
        self._has_place = False  # among the `tools.max_environments` that may be open

    async def step(self, text: str, pictures: Sequence[PictureSource], is_last_turn: bool) -> StepResult:
        if not self._has_place:
            self._has_place = await self._sessions.acquire()
        try:
            outcome = await self._guard.run(lambda: self._step(text, pictures), self._sample.source, self._sample.id)
        except EpisodeLost:
            await self._wait_for_process()
            raise
        result = StepResult(calls=[record := CallRecord(user_environment.NAME)])
        try:
            result.observations = [_content_of(outcome, self._guard, result)]
        except ToolFailure as failure:
            record.failure, result.observations = failure.kind, [self.refusal(str(failure))]
            # After a hang or a crash the instance is unusable, and after an outage the episode will be left out.
            result.is_done = not all(call.was_shown for call in result.code_calls)
        if isinstance(outcome, Outcome):
            result.is_done, result.reward = outcome.is_done, outcome.reward
        return result

    def refusal(self, reason: str) -> Content:
        return [f"Error: {reason}"]

    async def close(self) -> None:
        try:
            if self._runner:
                self._runner.load -= 1
                closing = self._runner.handle.submit(ToolRunner.close_session, self._session)
                task = asyncio.current_task()
                if not (task and task.cancelling()) and (failure := await result_of(closing)):
                    self._guard.reported(failure)  # the episode is complete, so this does not count against it
        finally:
            if self._has_place:
                self._sessions.release()

    async def _step(self, text: str, pictures: Sequence[PictureSource]) -> Result:
        """Steps the instance, after opening the episode in the least loaded runner if this is its first step."""
        if self._runner is None:
            kept = []
            for picture in pictures:
                if isinstance(stored := await _store_picture(picture), Failure):
                    return stored
                kept.append(stored)
            self._runner = self._pool.runner(self._may_spread)
            self._runner.load += 1
            await result_of(self._runner.handle.submit(ToolRunner.open_session, self._session, self._sample, kept))
        outcome = await result_of(self._runner.handle.submit(ToolRunner.step, self._session, text))
        if outcome is Lost.INSTANCE:
            raise EpisodeLost
        return outcome

    async def _wait_for_process(self) -> None:
        """Waits until a new process is ready for this episode, whose instance was lost.

        Only a few such processes run at once. If this waited inside a step, it would hold a thread and a place among
        the concurrent calls, which the episodes in those processes need to finish.
        """
        assert self._runner
        while not await result_of(self._runner.handle.submit(ToolRunner.session_has_process, self._session)):
            await asyncio.sleep(_POLL_SECONDS)


def _content_of(outcome: Result, guard: CallGuard, result: StepResult) -> Content:
    """Records a call of a tool or of the user's environment in `result`, and returns its content.

    If it has none, this raises the `ToolFailure` to show to the policy.
    """
    if isinstance(outcome, ToolFailure):  # the call never reached the code
        raise outcome
    if isinstance(outcome, Outcome):
        result.code_calls.append(CodeCall(guard.name))
        return outcome.content
    result.code_calls.append(CodeCall(guard.name, outcome, was_shown=outcome.kind is Kind.ERROR))
    if outcome.kind is Kind.HANG:
        raise ToolFailure("timeout", "no reply in time")
    raise ToolFailure("outage" if outcome.kind is Kind.OUTAGE else "exception", outcome.reason)


async def _store_picture(picture: PictureSource) -> StoredPicture | Failure:
    """Puts an image in the object store, and returns the reference, or the failure if the image cannot be read."""
    try:
        return await picture.kept()
    except (UserError, OSError) as error:  # the image's file has disappeared since the row was read
        return replace(Failure.of(error), kind=Kind.OUTAGE)
