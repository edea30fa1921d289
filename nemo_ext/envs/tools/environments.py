"""The two kinds of `Environment`, which replies to each of the policy's turns in a multi-turn episode.

One runs the recipe's tools, and the other steps a user's environment.
"""

import asyncio
import copy
import itertools
from collections.abc import Sequence

from nemo_ext.core.errors import UserError
from nemo_ext.data.sample import Sample
from nemo_ext.envs.tools import user_environment
from nemo_ext.envs.tools.builtin import ocr, rewatch, terminate
from nemo_ext.envs.tools.deadline import as_failure
from nemo_ext.envs.tools.dialects import Call
from nemo_ext.envs.tools.function import VIDEO_INDEX_ARGUMENT, Tool
from nemo_ext.envs.tools.interface import CallRecord, Content, Environment, StepResult, ToolFailure
from nemo_ext.envs.tools.pictures import ObservationMedia, PictureSource, StoredMedia, StoredPicture, StoredVideo
from nemo_ext.envs.tools.pool import CallLimiter, Runner, ToolPool
from nemo_ext.envs.tools.runner import Outcome, ToolRunner
from nemo_ext.envs.tools.toolbox import Toolbox
from nemo_ext.runtime.handles import result_of

_session_numbers = itertools.count()


class EnvironmentFactory:
    """Provides each episode with its `Environment`, which runs either the recipe's tools or the user's environment."""

    def __init__(self, toolbox: Toolbox, pool: ToolPool) -> None:
        self.pool, self._settings = pool, toolbox.settings
        self._tools = ToolEnvironment(toolbox, pool)
        self._guard = CallLimiter(f"The environment {self._settings.environment}", self._settings.concurrency)
        self._sessions = asyncio.Semaphore(self._settings.max_environments)
        self.names = toolbox.names or [user_environment.NAME]  # the names under which metrics count calls

    def for_episode(self, sample: Sample, videos: Sequence[StoredVideo] = ()) -> Environment:
        """Returns the environment for a new episode on `sample`, whose prompt has the given videos.

        A `ToolEnvironment` keeps no state for an episode, so all episodes without a video share the same one.
        """
        if self._settings.environment:
            return UserEnvironment(sample, self.pool, self._guard, self._sessions, self._settings.spread)
        return self._tools.with_videos(videos) if videos else self._tools


class ToolEnvironment:
    """The `Environment` that parses the tool calls in each turn, runs them, and returns the results as observations.

    The episode ends with a turn that makes no call, or with a call of `terminate`. Calls in the reasoning are ignored.
    """

    def __init__(self, toolbox: Toolbox, pool: ToolPool) -> None:
        self._toolbox, self._dialect, self._pool = toolbox, toolbox.dialect, pool
        self.role = self._dialect.role
        self._guards = {name: CallLimiter(f"The tool {name}", self._slots(name)) for name in toolbox.names}
        self._videos: Sequence[StoredVideo] = ()

    def with_videos(self, videos: Sequence[StoredVideo]) -> "ToolEnvironment":
        """Returns a copy whose tools can use these videos. The copy shares this environment's concurrency limits."""
        other = copy.copy(self)
        other._videos = videos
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
                content = await self._run(tool, call, pictures)
                result.observations.append(self._dialect.observation(content, shown, call.name))
                shown += sum(isinstance(part, ObservationMedia) and part.picture is not None for part in content)
            except ToolFailure as failure:
                record.failure = failure.kind
                result.observations.append(self.refusal(str(failure)))
            result.calls.append(record)
        return result

    def refusal(self, reason: str) -> Content:
        return self._dialect.observation([f"Error: {reason}"], 0)

    def close(self) -> None:
        """Does nothing, because this environment keeps no state for an episode."""

    async def _run(self, tool: Tool, call: Call, pictures: Sequence[PictureSource]) -> Content:
        """Finds the image or video that a call refers to, and runs the tool within its concurrency limit."""
        arguments, which = self._dialect.arguments(call, tool)
        if tool.picture_parameter and max(which, 0) >= len(pictures):
            raise ToolFailure("bad_arguments", f"there is no {self._dialect.picture_name(which)}")
        guard = self._guards[tool.name]
        async with guard.slots:
            picture: StoredMedia | None = (
                await _store_picture(pictures[which], guard) if tool.picture_parameter else None
            )
            if tool.video_parameter:
                picture = self._video(arguments.pop(VIDEO_INDEX_ARGUMENT, 0))
            outcome = await self._call(tool, Call(tool.name, arguments), picture)
        return guard.checked(outcome).content

    def _video(self, which: object) -> StoredVideo:
        """Returns the prompt's video with the index that the policy gave. Raises `ToolFailure` if there is none."""
        for number, video in enumerate(self._videos):
            if which in (number, str(number)):
                return video
        raise ToolFailure("bad_arguments", f"there is no video with {VIDEO_INDEX_ARGUMENT} {which!s:.20}")

    async def _call(self, tool: Tool, call: Call, picture: StoredMedia | None) -> Outcome | ToolFailure:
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

    The first step picks a `ToolRunner`, which executes the steps in the driver or in a worker process. That runner
    holds the environment's instance, so every later step goes to it.
    """

    role = "user"

    def __init__(
        self, sample: Sample, pool: ToolPool, guard: CallLimiter, sessions: asyncio.Semaphore, may_spread: bool
    ) -> None:
        self._sample, self._pool, self._guard, self._may_spread = sample, pool, guard, may_spread
        self._sessions, self._session = sessions, next(_session_numbers)
        self._runner: Runner | None = None

    async def step(self, text: str, pictures: Sequence[PictureSource], is_last_turn: bool) -> StepResult:
        try:
            runner = self._runner or await self._begin(pictures)
            async with self._guard.slots:
                outcome = await result_of(runner.handle.submit(ToolRunner.step, self._session, text))
            stepped = self._guard.checked(outcome)
        except ToolFailure as failure:
            return StepResult([self.refusal(str(failure))], [CallRecord(user_environment.NAME, failure=failure.kind)])
        return StepResult(
            [stepped.content], [CallRecord(user_environment.NAME)], stepped.is_done, reward=stepped.reward
        )

    def refusal(self, reason: str) -> Content:
        return [f"Error: {reason}"]

    def close(self) -> None:
        if self._runner:
            self._runner.load -= 1
            self._sessions.release()
            self._runner.handle.submit(ToolRunner.close_session, self._session)

    async def _begin(self, pictures: Sequence[PictureSource]) -> Runner:
        """Picks the process that will host this episode of the user's environment, opens it there, and returns a
        handle.

        Waits while `tools.max_environments` episodes are open.
        """
        async with self._guard.slots:
            kept = [await _store_picture(picture, self._guard) for picture in pictures]
        await self._sessions.acquire()
        async with self._guard.slots:
            self._runner = self._pool.runner(self._may_spread)
            self._runner.load += 1
            await result_of(self._runner.handle.submit(ToolRunner.open_session, self._session, self._sample, kept))
        return self._runner


async def _store_picture(picture: PictureSource, guard: CallLimiter) -> StoredPicture:
    """Puts an image in the object store and returns the reference. Raises `ToolFailure` if it cannot be read."""
    try:
        return await picture.kept()
    except (UserError, OSError) as error:  # the image's file has disappeared since the row was read
        raise guard.reported(as_failure(error)) from None
