"""Tool calls whose arguments are written as bare text in tags."""

from typing import Literal

import pytest

from nemo_ext.envs.tools.dialects import Qwen
from nemo_ext.envs.tools.function import Tool
from nemo_ext.envs.tools.interface import ToolFailure


def shelve(
    count: int, bay: int | None, rows: int = 3, side: Literal["left", "right"] = "left", note: str = "-"
) -> list:
    """Returns its arguments."""
    return [count, bay, rows, side, note]


def called(**texts):
    tags = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in texts.items())
    tool, (call,) = (
        Tool("shelve", shelve, 1000),
        Qwen().calls(f"<tool_call><function=shelve>{tags}</function></tool_call>"),
    )
    return tool(Qwen().arguments(call, tool)[0], None)


def test_an_empty_tag_is_the_default_or_null_unless_empty_text_is_a_value():
    assert called(count="2", bay="", rows=" ", side="", note="") == [2, None, 3, "left", ""]
    with pytest.raises(ToolFailure, match="count"):
        called(count="", bay="1")
    with pytest.raises(ToolFailure, match="colour"):
        called(count="2", bay="1", colour="")
