"""An example agent that uses the `openai` client and implements its own tool for zooming into an image.

The agent is ordinary client code. Nothing in it depends on the model being trained.
"""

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
_CONNECTIONS = openai.DefaultHttpxClient()  # shared, since each new client loads the TLS certificates again


def zooming(base_url: str, api_key: str, model: str, messages: list[Any], turns: int = 2) -> None:
    """Runs one episode: queries the model and executes its zoom calls, until it answers or has had `turns` turns.

    The function returns no reward, so the recipe's rewards score the last reply.
    """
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
    """Decodes and returns the first image in the last of the chat messages. The image must be a base64 data URL."""
    url = next(part["image_url"]["url"] for part in messages[-1]["content"] if part["type"] == "image_url")
    return PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def zoomed(picture: PIL.Image.Image, box: Any) -> list[Any]:
    """Crops `picture` to `box`, and returns the crop as the content of an OpenAI tool message.

    `box` is left, top, right and bottom, from 0 to 1000. If it is not valid, the content is an error text instead.
    """
    try:
        left, top, right, bottom = (min(max(edge / 1000, 0), 1) for edge in box)
        width, height = picture.size
        file = io.BytesIO()
        picture.crop((left * width, top * height, right * width, bottom * height)).save(file, "PNG", compress_level=1)
    except (TypeError, ValueError, SystemError):
        return [{"type": "text", "text": "Bad box"}]
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}]
