"""Executes tool calls and environment steps, and preprocesses the images and videos that they return for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from PIL.Image import Image as Picture

from nemo_ext.config.tools import Tools
from nemo_ext.core.errors import UserError
from nemo_ext.core.stored import Store
from nemo_ext.core.trajectory import Video
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.sample import Sample
from nemo_ext.data.video_files import UnusableVideo
from nemo_ext.data.videos import VideoReader
from nemo_ext.envs.tools.builtin import BUILT_IN
from nemo_ext.envs.tools.deadline import run_with_timeout
from nemo_ext.envs.tools.dialects import Call
from nemo_ext.envs.tools.footage import Footage
from nemo_ext.envs.tools.interface import Content, RawContent, ToolFailure, as_content
from nemo_ext.envs.tools.pictures import ObservationMedia, StoredMedia, StoredPicture
from nemo_ext.envs.tools.process import ToolProcess, ray_address_of_this_process
from nemo_ext.envs.tools.toolbox import Toolbox
from nemo_ext.envs.tools.user_environment import EnvironmentClass, EnvironmentSession
from nemo_ext.system.user_code import ImportContext


@dataclass(frozen=True)
class RunnerSetup:
    """The arguments for constructing a `ToolRunner`, which executes tool calls in the driver or in a worker process."""

    settings: Tools
    resizer: ImageResizer | None  # None for a model that takes no images
    max_images: int  # the most images that an episode may have
    store: Store
    videos: VideoReader | None = None  # None for a model that takes no videos
    video_tokens: int | None = None  # the token budget of a video that a tool returns
    code: ImportContext = field(default_factory=ImportContext)  # where the driver finds the user's code
    ray_address: str | None = field(default_factory=ray_address_of_this_process)  # of the driver's Ray, if it has one


@dataclass(frozen=True)
class Outcome:
    """The result of a successful tool call or environment step, with its images and videos ready for the model."""

    content: Content
    reward: float = 0.0
    is_done: bool = False


class ToolRunner:
    """Executes tool calls and the steps of a user's environment, in the driver or in a tool worker.

    The methods block, and several threads may call them at once. A `ToolFailure` is returned and not raised, because it
    is an ordinary result that the policy is shown.
    """

    def __init__(self, setup: RunnerSetup) -> None:
        settings = setup.settings
        self._setup, self._toolbox = setup, Toolbox(settings)
        self._user_tool_process = ToolProcess(
            self._toolbox.user_tool_paths, self._toolbox.dialect.frame, settings.timeout
        )
        self._environment = EnvironmentClass(settings) if settings.environment else None
        self._sessions: dict[int, EnvironmentSession] = {}

    def call(self, call: Call, picture: StoredMedia | None) -> Outcome | ToolFailure:
        """Runs one tool call under the timeout, on the given image or video, and returns its result or its failure.

        The call's arguments must already be converted from the form in which the policy wrote them to those of the
        tool's function.
        """
        tool, seconds = self._toolbox.find(call.name), self._setup.settings.timeout
        try:
            opened = run_with_timeout(seconds, picture.open) if picture else None
            if tool.name in self._toolbox.user_tool_paths:
                content = self._user_tool_process.call(tool.name, call.arguments, opened)
            else:
                content = run_with_timeout(seconds, lambda: as_content(tool(call.arguments, opened)))
            return Outcome(self._preprocess(content))
        except ToolFailure as failure:
            return failure

    def call_each(self, calls: Sequence[tuple[Call, StoredMedia | None]]) -> list[Outcome | ToolFailure]:
        """Runs a batch of tool calls one after another, and returns their results in order."""
        return [self.call(call, picture) for call, picture in calls]

    def open_session(self, session: int, sample: Sample, pictures: Sequence[StoredPicture]) -> None:
        """Registers a new episode of the user's environment under the id `session`, which `step` then takes."""
        assert self._environment is not None
        self._sessions[session] = EnvironmentSession(self._environment, sample, pictures)

    def step(self, session: int, text: str) -> Outcome | ToolFailure:
        """Steps episode `session` of the user's environment with the policy's turn. A failure is returned."""
        try:
            content, reward, is_done = self._sessions[session].step(text, self._setup.settings.timeout)
        except ToolFailure as failure:
            return failure
        if is_done:  # the last observation is never read
            return Outcome([], reward, is_done)
        return Outcome(self._preprocess(content), reward)

    def close_session(self, session: int) -> None:
        """Drops a finished episode, which frees its environment instance and its thread."""
        del self._sessions[session]

    def _preprocess(self, content: RawContent) -> Content:
        """Preprocesses the images and videos in a tool's result for the model, and keeps its text as it is.

        At most `max_images` + 1 are kept. One too many already makes the episode reject the whole result.
        """
        shown: Content = []
        pictures = 0
        for part in content:
            if isinstance(part, str):
                shown.append(part)
            elif pictures <= self._setup.max_images:
                pictures += 1
                shown.append(
                    self._preprocess_video(part) if isinstance(part, Footage) else self._preprocess_picture(part)
                )
        return shown

    def _preprocess_video(self, footage: Footage) -> ObservationMedia:
        """Decodes a video that a tool returned, under the timeout, and puts its frames in the object store."""
        setup = self._setup
        if setup.videos is None:
            raise UserError("a tool gave a video, and the model takes none")
        read = partial(setup.videos.read, footage.finder, footage.video, setup.video_tokens)

        def read_or_refuse() -> Video:
            try:
                return read()
            except UnusableVideo:  # the original message would reveal the file's name to the policy
                raise ToolFailure("bad_arguments", "that span is empty, outside the video or unreadable") from None

        return ObservationMedia(run_with_timeout(setup.settings.timeout, read_or_refuse).stored_in(setup.store), None)

    def _preprocess_picture(self, picture: Picture) -> ObservationMedia:
        """Resizes an image that a tool returned for the model, and puts it in the object store."""
        if self._setup.resizer is None:
            raise UserError("a tool gave a picture, and the model has no image processor")
        return ObservationMedia.of(picture, self._setup.resizer(picture), self._setup.store)


class PooledToolRunner(ToolRunner):
    """The `ToolRunner` that executes tool calls and environment steps in a tool worker process.

    With `tools.spread`, it takes the driver's working directory and import paths, so that it finds the user's tools and
    environment. Otherwise it does not load the user's code.
    """

    def __init__(self, setup: RunnerSetup) -> None:
        if setup.settings.spread:
            setup.code.enter()
            if setup.ray_address and not ray_address_of_this_process():  # a local worker, whose tools use Ray
                from nemo_ext.runtime.ray_session import join_the_drivers_ray

                join_the_drivers_ray(setup.ray_address)
        else:  # the user's code does not run in this process, so do not import it
            built_in = [path for path in setup.settings.use if path in BUILT_IN]
            setup = replace(setup, settings=setup.settings.model_copy(update={"use": built_in, "environment": None}))
        super().__init__(setup)
        self._toolbox.require_programs()
