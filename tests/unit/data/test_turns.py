"""Conversations that are stored in another form than the model gets: each equals the same row written plainly."""

import pytest

from nemo_ext.core.errors import UserError
from nemo_ext.data.records import RowFormat, to_sample

ASKED = {"role": "user", "content": "How warm is it in Oslo and in Lima?"}


def read(*turns, **columns):
    sample = to_sample({"messages": [ASKED, *turns], **columns}, "row", "test")
    assert not sample.warnings
    return [(each.role, each.text, each.images, each.extras) for each in sample.messages], sample.tools


def said(text, role="assistant", **keys):
    return {"role": role, "content": text, **keys}


def call(city, name="warmth", **keys):
    return {"type": "function", "function": {"name": name, "arguments": {"city": city}}, **keys}


OSLO, LIMA = (f'{{"name": "warmth", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Lima"))
BOTH = said("", tool_calls=[call("Oslo", id="a"), call("Lima", id="b")])


@pytest.mark.parametrize(
    ("stored", "plain"),
    [
        ([said("<think>Hm.</think>\n"), said("Cold.")], said("<think>Hm.</think>\nCold.")),
        ([said("Cold."), said("Warm."), said(" Both.")], said("Cold.\nWarm. Both.")),
        ([said("", reasoning_content="Hm."), said("Cold.")], said("Cold.", reasoning_content="Hm.")),
        ([said("", tool_calls=[call("Oslo")]), said(LIMA, "function_call")], BOTH),
        ([said("Wait."), said(OSLO, "tool_call")], said("Wait.", tool_calls=[call("Oslo")])),
        (
            [said(f"<think>{LIMA}?</think>\n{OSLO}", "function_call")],
            said(f"<think>{LIMA}?</think>", tool_calls=[call("Oslo")]),
        ),
        ([said(f'Not {{"a": 1}}. [{OSLO}, {LIMA}]\n', "function_call")], BOTH | {"content": 'Not {"a": 1}.'}),
        (
            [said(f"So.<tool_call>{OSLO}</tool_call><tool_call>{LIMA}</tool_call>", "tool_call")],
            BOTH | {"content": "So."},
        ),
        *(
            ([said([part, {"type": "text", "text": "Cold."}])], said("Cold.", reasoning_content="Hm."))
            for part in (
                {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                {"type": "reasoning", "value": "Hm."},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            )
        ),
    ],
)
def test_a_reply_is_one_turn_however_it_is_stored(stored, plain):
    assert read(*stored) == read(plain)


def test_messages_stay_apart_if_the_first_is_context_or_ends_in_a_call_or_was_sampled_so():
    assert len(read(said("Warm.", loss=False), said("Cold."))[0]) == len(read(BOTH, said("Cold."))[0]) == 3
    row = {"messages": [ASKED, said("Warm."), said("Cold.")]}
    assert len(to_sample(row, "", "", RowFormat(is_as_sampled=True)).messages) == 3


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([said("Warm."), said("Cold.", weight=0.5)], "are one turn"),
        ([said("<think>Hm.</think> warmth(Oslo)", "function_call")], "function_call turn must end with its call"),
        ([BOTH, said("24", "tool", tool_call_id="b")], "a, b do not have one result each"),
        ([said([{"type": "image", "source": {"type": "file", "file_id": "f"}}], "user")], "neither data nor a url"),
    ],
)
def test_a_conversation_that_would_change_its_meaning_is_refused(turns, message):
    with pytest.raises(UserError, match=message):
        read(*turns)


def test_results_follow_their_calls_and_keep_their_images():
    cold, warm = said("<image>3", "tool", tool_call_id="a"), said("<image>24", "tool", tool_call_id="b")
    messages, _ = read(BOTH, warm, cold, images=["lima.png", "oslo.png"])
    assert [each[1:3] for each in messages[2:]] == [("3", ["oslo.png"]), ("24", ["lima.png"])]
    named = said("", tool_calls=[call("Oslo"), call("Oslo", "wind")])
    messages, _ = read(named, said("gale", "tool", name="wind"), said("3", "tool", name="warmth"))
    assert [each[1] for each in messages[2:]] == ["3", "gale"]
    unpaired = to_sample({"messages": [ASKED, BOTH, said("3", "tool", tool_call_id="z")]}, "", "")
    assert "tool_call_id" in unpaired.warnings[0]


def test_anthropics_messages_equal_openais():
    uses = [{"type": "tool_use", "id": city, "name": "warmth", "input": {"city": city}} for city in ("Oslo", "Lima")]
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": "AAAA"}}
    results = [
        {"type": "tool_result", "tool_use_id": "Lima", "content": [picture], "is_error": False},
        {"type": "tool_result", "tool_use_id": "Oslo", "content": "3"},
        {"type": "image", "source": {"type": "url", "url": "map.png"}},
    ]
    schema = {"type": "object", "properties": {}}
    assert read(said(uses), said(results, "user"), tools=[{"name": "warmth", "input_schema": schema}]) == read(
        BOTH,
        said("3", "tool"),
        said([{"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,AAAA"}}], "tool"),
        said([{"type": "image", "image": "map.png"}], "user"),
        tools=[{"type": "function", "function": {"name": "warmth", "parameters": schema}}],
    )
