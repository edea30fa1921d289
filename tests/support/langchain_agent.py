"""An agent for the demo's image-zoom task, written with LangChain as a user would write it."""

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain.tools import tool
from langchain_openai import ChatOpenAI

from nemo_ext.demo.agent import first_picture, zoomed


def zooming(base_url, api_key, model, messages):
    picture = first_picture(messages)

    @tool
    def image_zoom_in_tool(bbox_2d: list[float]) -> list:
        """Look more closely at a box, given as left, top, right and bottom from 0 to 1000."""
        return zoomed(picture, bbox_2d)

    policy = ChatOpenAI(base_url=base_url, api_key=api_key, model=model)
    agent = create_agent(policy, [image_zoom_in_tool], middleware=[ModelCallLimitMiddleware(run_limit=2)])
    agent.invoke({"messages": messages})
