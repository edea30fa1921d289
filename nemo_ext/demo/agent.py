"""An agent on the `openai` client, with a zoom tool of its own. Nothing in it knows that it is being trained."""

import base64
import io
import json
from typing import Any

import openai
import PIL.Image

ZOOM: Any = {
    "type": "function",
    "function": {
        "name": "image_zoom_in_tool",
        "description": "Look more closely at a box, given as left, top, right and bottom from 0 to 1000.",
        "parameters": {
            "type": "object",
            "properties": {"bbox_2d": {"type": "array", "items": {"type": "number"}}},
            "required": ["bbox_2d"],
        },
    },
}
_CONNECTIONS = openai.DefaultHttpxClient()  # a new one for each episode would load the certificates again


def zooming(base_url: str, api_key: str, model: str, messages: list[Any], turns: int = 2) -> None:
    """Asks until the model answers. It returns nothing, so the recipe's rewards score the last reply."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=_CONNECTIONS)
    picture = first_picture(messages)
    for _ in range(turns):
        reply = client.chat.completions.create(model=model, messages=messages, tools=[ZOOM]).choices[0].message
        if not reply.tool_calls:
            return
        messages.append(reply)
        for call in reply.tool_calls:
            arguments = json.loads(call.function.arguments) if call.type == "function" else {}
            result = zoomed(picture, arguments.get("bbox_2d"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def first_picture(messages: list[Any]) -> PIL.Image.Image:
    """That of the last message."""
    url = next(part["image_url"]["url"] for part in messages[-1]["content"] if part["type"] == "image_url")
    return PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def zoomed(picture: PIL.Image.Image, box: Any) -> list[Any]:
    """The content of a tool's message: the part in the box, or what is wrong with the box."""
    try:
        left, top, right, bottom = (min(max(edge / 1000, 0), 1) for edge in box)
        width, height = picture.size
        file = io.BytesIO()
        picture.crop((left * width, top * height, right * width, bottom * height)).save(file, "PNG", compress_level=1)
    except (TypeError, ValueError, SystemError):
        return [{"type": "text", "text": "Bad box"}]
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}]
