"""A recipe's tools: it describes them in prompts, and answers the calls in a turn."""

import os
import shutil

from PIL.Image import Image as Picture

from nemo_ext.config.tools import Tools
from nemo_ext.data.sample import Sample
from nemo_ext.errors import UserError
from nemo_ext.tools.builtin import BUILT_IN, ocr, terminate
from nemo_ext.tools.deadline import Guard
from nemo_ext.tools.dialects import DIALECTS, Call
from nemo_ext.tools.function import Tool
from nemo_ext.tools.process import ToolProcess
from nemo_ext.tools.reaction import CallRecord, Content, Pictures, Reaction, ToolFailure, as_content
from nemo_ext.tools.server import ToolServer
from nemo_ext.user_code import load_object


class Toolbox:
    """It keeps nothing between calls, so one serves every episode."""

    def __init__(self, settings: Tools) -> None:
        self._settings, self._dialect = settings, DIALECTS[settings.dialect]
        self.role = self._dialect.role
        self._server = ToolServer(settings) if settings.server else None
        named = [(name, self._server.tool(name)) for name in settings.server_tools if self._server]
        self._own: dict[str, str] = {}  # the paths of the user's tools, by name
        for path in dict.fromkeys([*settings.use, *self._dialect.always * bool(settings.use or named)]):
            name = self._dialect.names.get(path) or path.replace(":", ".").rpartition(".")[2]
            named.append((name, load_object(path, "tool", BUILT_IN)))
            if path not in BUILT_IN:
                self._own[name] = path
        self._process = ToolProcess(self._own, self._dialect.frame, settings.timeout)
        self._tools: dict[str, Tool] = {}
        self._guards: dict[str, Guard] = {}
        for name, function in named:
            if name.lower() in self._tools:
                raise UserError(f"two tools are named {name}; leave one out of tools.use or tools.server_tools")
            self._tools[name.lower()] = Tool(name, function, self._dialect.frame)
            slots = settings.concurrency
            if function is ocr:
                slots = min(slots, len(os.sched_getaffinity(0)))
            if name in settings.server_tools:
                slots = min(slots, settings.server_concurrency)
            self._guards[name] = Guard(f"The tool {name}", settings.timeout, slots)
        self.names = [tool.name for tool in self._tools.values()]

    def check(self) -> None:
        """What must be there on the machine that trains."""
        if "ocr" in self._settings.use and not shutil.which("tesseract"):
            raise UserError("the tool ocr needs Tesseract, and there is none on the PATH: apt install tesseract-ocr")
        if self._server:
            self._server.check()

    def introduce(self, sample: Sample) -> Sample:
        if not self._tools or not self._settings.describe:
            return sample
        return self._dialect.introduce(sample, list(self._tools.values()))

    def react(self, text: str, pictures: Pictures, is_last_turn: bool) -> Reaction:
        is_thinking = text.rfind("<think>") > text.rfind("</think>")
        calls = [] if is_thinking else self._dialect.calls(text.rpartition("</think>")[2])
        reaction, shown = Reaction(is_done=not calls), len(pictures)
        for call in calls:
            record = CallRecord(None)
            try:
                tool = self._find(call, record)
                if is_last_turn and tool.function is not terminate:
                    continue  # its result would never be read
                content = self._run(tool, Call(tool.name, record.arguments), pictures)
                if tool.function is terminate:
                    return Reaction(calls=[*reaction.calls, record], is_done=True, answer=str(content[0]))
                reaction.observations.append(self._dialect.observation(content, shown))
                shown += sum(isinstance(part, Picture) for part in content)
            except ToolFailure as failure:
                record.failure = failure.kind
                reaction.observations.append(self.refusal(str(failure)))
            reaction.calls.append(record)
        return reaction

    def refusal(self, reason: str) -> Content:
        return self._dialect.observation([f"Error: {reason}"], 0)

    def _find(self, call: Call | ToolFailure, record: CallRecord) -> Tool:
        if isinstance(call, ToolFailure):
            raise call
        if (tool := self._tools.get(call.name.strip().lower())) is None:
            raise ToolFailure("unknown_tool", f"there is no tool {call.name:.60}; use {', '.join(self.names)}")
        record.name, record.arguments = tool.name, call.arguments
        return tool

    def _run(self, tool: Tool, call: Call, pictures: Pictures) -> Content:
        arguments, which = self._dialect.arguments(call, tool)
        if tool.picture_parameter and which >= len(pictures):
            raise ToolFailure("bad_arguments", f"there is no {self._dialect.picture_name(which)}")
        guard = self._guards[tool.name]
        if tool.name not in self._own:
            return guard.run(lambda: as_content(tool(arguments, lambda: pictures[which]())))
        picture = guard.run(pictures[which]) if tool.picture_parameter else None
        return guard.watch(lambda: self._process.call(tool.name, arguments, picture))
