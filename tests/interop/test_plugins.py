"""Both plug-ins, in their real frameworks, over a Chat Completions server that follows a script."""

import json
from contextlib import asynccontextmanager

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from starlette.responses import JSONResponse
from starlette.routing import Route, Router

from multimodal_kit import Store
from multimodal_kit.interop import langchain as langchain_plugin
from multimodal_kit.interop import pydantic_ai as pydantic_plugin
from tests.interop.hosting import UPLOAD, hosted, invert
from tests.interop.posting import answer, user
from tests.pictures import numbered, picture


class PydanticChat:
    def __init__(self, url, session, tools, name="scripted"):
        model = OpenAIChatModel(name, provider=OpenAIProvider(base_url=url, api_key="none"))
        windows = [pydantic_plugin.MediaWindow(lambda context: session)] if session else []
        self.agent = pydantic_ai.Agent(
            model, tools=tools, instructions="Own.", capabilities=windows
        )
        self.stored = b"[]"

    async def say(self, text, *files):
        prompt = [
            text,
            *(pydantic_ai.BinaryContent(data, media_type="image/png") for data in files),
        ]
        history = ModelMessagesTypeAdapter.validate_json(self.stored)
        result = await self.agent.run(prompt, message_history=history)
        self.stored = result.all_messages_json()
        return result.output


class LangChainChat:
    def __init__(self, url, session, tools, name="scripted"):
        model = ChatOpenAI(model=name, base_url=url, api_key="none", use_responses_api=False)
        windows = [langchain_plugin.MediaWindow(lambda runtime: session)] if session else []
        self.agent = create_agent(
            model, tools, system_prompt="Own.", middleware=windows, checkpointer=InMemorySaver()
        )

    async def say(self, text, *files):
        config = {"configurable": {"thread_id": "t"}}
        state = await self.agent.ainvoke({"messages": [user(text, *files)]}, config)
        self.stored = json.dumps([message.model_dump() for message in state["messages"]]).encode()
        return state["messages"][-1].content


@asynccontextmanager
async def upstream(*script):
    """A step is a tool's name and its arguments. Once they run out, it answers "Ok."."""
    bodies, steps = [], list(script)

    async def complete(request):
        bodies.append(await request.json())
        message = answer("Ok.")
        if steps:
            name, arguments = steps.pop(0)
            message = answer(None, f"call_{len(bodies)}", tool=name)
            message["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments)
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        head = {"id": f"r{len(bodies)}", "object": "chat.completion", "created": 1, "model": "m"}
        return JSONResponse({**head, "choices": choices})

    async with hosted(
        lambda url: Router([Route("/chat/completions", complete, methods=["POST"])])
    ) as url:
        yield url, bodies


def pictures(body):
    return json.dumps(body).count("data:image/")


@pytest.fixture(params=[PydanticChat, LangChainChat])
def framework(request):
    return request.param


async def test_tools_take_assets_and_return_media_and_history_holds_keys(framework):
    session = Store().session("c", user="alice")
    script = [
        ("invert", {"image": "user_upload_009"}),
        ("invert", {"image": UPLOAD}),
        ("view_asset", {"key": UPLOAD, "region": [0, 0, 32, 24]}),
    ]
    async with upstream(*script) as (url, bodies):
        chat = framework(url, session, [invert])
        assert await chat.say("Invert it", picture()) == "Ok."
        await chat.say("Thanks")
    assert f"Nearest keys: {UPLOAD}" in str(bodies[1]["messages"][-1])
    assert [pictures(body) for body in bodies[:4]] == [1, 1, 2, 3]
    assert "image key" in str(bodies[0]["tools"])
    assert str(bodies[-1]["messages"]).count("Own.") == 1
    _, made = await session.assets.list(rewound=True)
    assert (made.key, made.info.parents) == ("gen_v1_invert", (UPLOAD,))
    assert b"[asset:gen_v1_invert]" in chat.stored
    assert b"iVBOR" not in chat.stored


async def test_old_pictures_leave_and_a_named_one_comes_back(framework):
    session = Store().session("c", user="alice")
    async with upstream() as (url, bodies):
        chat = framework(url, session, [])
        for number in range(14):
            await chat.say(f"Number {number}", numbered(number, (1024, 768)))
        await chat.say("And the first picture?")
    assert pictures(bodies[-2]) < 14
    asked = str(bodies[-1]["messages"]).rpartition("And the first picture?")[2]
    assert UPLOAD in asked
    assert "data:image/" in asked
    assert len(await session.assets.list(rewound=True)) == 14
