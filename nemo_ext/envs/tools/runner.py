"""Runs tool calls and environment steps, and makes their pictures ready for the model."""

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
from nemo_ext.envs.tools.deadline import within
from nemo_ext.envs.tools.dialects import Call
from nemo_ext.envs.tools.footage import Footage
from nemo_ext.envs.tools.interface import Content, RawContent, ToolFailure, as_content
from nemo_ext.envs.tools.pictures import Kept, KeptPicture, Shown
from nemo_ext.envs.tools.process import ToolProcess
from nemo_ext.envs.tools.toolbox import Toolbox
from nemo_ext.envs.tools.user_environment import EnvironmentClass, EnvironmentSession
from nemo_ext.system.user_code import CodePlace


@dataclass(frozen=True)
class RunnerSetup:
    """All that a runner needs, in whichever process."""

    settings: Tools
    resizer: ImageResizer | None  # None for a model that takes no images
    max_images: int
    store: Store
    videos: VideoReader | None = None  # likewise
    video_tokens: int | None = None  # for one that a tool shows
    code: CodePlace = field(default_factory=CodePlace)


@dataclass(frozen=True)
class Outcome:
    """What a call or a step gave."""

    content: Content
    reward: float = 0.0
    is_done: bool = False


class ToolRunner:
    """Its methods block, and several threads may call them at once. A failure is returned, since it is a result."""

    def __init__(self, setup: RunnerSetup) -> None:
        settings = setup.settings
        self._setup, self._toolbox = setup, Toolbox(settings)
        self._users_tools = ToolProcess(self._toolbox.users_paths, self._toolbox.dialect.frame, settings.timeout)
        self._environment = EnvironmentClass(settings) if settings.environment else None
        self._sessions: dict[int, EnvironmentSession] = {}

    def call(self, call: Call, picture: Kept | None) -> Outcome | ToolFailure:
        """The call has the function's own arguments."""
        tool, seconds = self._toolbox.find(call.name), self._setup.settings.timeout
        try:
            opened = within(seconds, picture.open) if picture else None
            if tool.name in self._toolbox.users_paths:
                content = self._users_tools.call(tool.name, call.arguments, opened)
            else:
                content = within(seconds, lambda: as_content(tool(call.arguments, opened)))
            return Outcome(self._shown(content))
        except ToolFailure as failure:
            return failure

    def call_each(self, calls: Sequence[tuple[Call, Kept | None]]) -> list[Outcome | ToolFailure]:
        """One after another."""
        return [self.call(call, picture) for call, picture in calls]

    def open_session(self, session: int, sample: Sample, pictures: Sequence[KeptPicture]) -> None:
        """Begins an episode of the environment."""
        assert self._environment is not None
        self._sessions[session] = EnvironmentSession(self._environment, sample, pictures)

    def step(self, session: int, text: str) -> Outcome | ToolFailure:
        """The environment's reply to a turn."""
        try:
            content, reward, is_done = self._sessions[session].step(text, self._setup.settings.timeout)
        except ToolFailure as failure:
            return failure
        if is_done:  # the last observation is never read
            return Outcome([], reward, is_done)
        return Outcome(self._shown(content), reward)

    def close_session(self, session: int) -> None:
        """Lets its instance and its thread go."""
        del self._sessions[session]

    def _shown(self, content: RawContent) -> Content:
        """Pictures after the first too many are left out, since the episode will refuse the whole anyway."""
        shown: Content = []
        pictures = 0
        for part in content:
            if isinstance(part, str):
                shown.append(part)
            elif pictures <= self._setup.max_images:
                pictures += 1
                shown.append(self._video_shown(part) if isinstance(part, Footage) else self._picture_shown(part))
        return shown

    def _video_shown(self, footage: Footage) -> Shown:
        setup = self._setup
        if setup.videos is None:
            raise UserError("a tool gave a video, and the model takes none")
        read = partial(setup.videos.read, footage.finder, footage.video, setup.video_tokens)

        def read_or_refuse() -> Video:
            try:
                return read()
            except UnusableVideo:  # its message would tell the policy the file's name
                raise ToolFailure("bad_arguments", "that span is empty, outside the video or unreadable") from None

        return Shown(within(setup.settings.timeout, read_or_refuse).kept_in(setup.store), None)

    def _picture_shown(self, picture: Picture) -> Shown:
        if self._setup.resizer is None:
            raise UserError("a tool gave a picture, and the model has no image processor")
        return Shown.of(picture, self._setup.resizer(picture), self._setup.store)


class PooledToolRunner(ToolRunner):
    """In a process of its own, it finds users' code as the driver does."""

    def __init__(self, setup: RunnerSetup) -> None:
        if setup.settings.spread:
            setup.code.enter()
        else:  # their code is not even imported here
            built_in = [path for path in setup.settings.use if path in BUILT_IN]
            setup = replace(setup, settings=setup.settings.model_copy(update={"use": built_in, "environment": None}))
        super().__init__(setup)
        self._toolbox.require_programs()
