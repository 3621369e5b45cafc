"""Both plug-ins, in their real frameworks, over a Chat Completions server that follows a script."""

import asyncio
import json
import re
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

from multimodal_kit import Box, ContextPolicy, ImageAsset, Media, Point, Store
from multimodal_kit.interop import langchain as langchain_plugin
from multimodal_kit.interop import pydantic_ai as pydantic_plugin
from multimodal_kit.messages import Capabilities
from tests.context.engines import Ocr
from tests.interop.hosting import UPLOAD, hosted, invert
from tests.interop.posting import answer, user
from tests.pictures import numbered, picture


class PydanticChat:
    def __init__(self, url, session, tools, name="scripted", **options):
        model = OpenAIChatModel(name, provider=OpenAIProvider(base_url=url, api_key="none"))
        windows = (
            [pydantic_plugin.MediaWindow(lambda context: session, **options)] if session else []
        )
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
    def __init__(self, url, session, tools, name="scripted", **options):
        model = ChatOpenAI(model=name, base_url=url, api_key="none", use_responses_api=False)
        windows = (
            [langchain_plugin.MediaWindow(lambda runtime: session, **options)] if session else []
        )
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


@pytest.mark.filterwarnings("error:Could not generate return schema")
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


async def test_a_tool_gets_places_in_the_originals_pixels(framework):
    got = []

    async def crop(image: ImageAsset, box: Box, marks: list[Point] | None = None) -> str:
        """Crop."""
        got.append((box.image, box.bounds, marks[0].x))
        return "Cropped."

    outside = {"image": UPLOAD, "box": [0, 0, 900, 900]}
    inside = {"image": UPLOAD, "box": [0, 0, 50, 25], "marks": [{"x": 10, "y": 5}]}
    async with upstream(("crop", outside), ("crop", inside)) as (url, bodies):
        policy = ContextPolicy(max_image_side=100)
        chat = framework(url, Store().session("c", user="alice"), [crop], policy=policy)
        await chat.say("Crop it", picture(size=(400, 200)))
    assert "pixels within 100x50" in str(bodies[1]["messages"][-1])
    assert got == [(UPLOAD, (0, 0, 200, 100), 40)]


async def test_a_model_that_cannot_see_gets_the_ocr_text(framework):
    told, blind = [], Capabilities(input_types=frozenset())
    async with upstream() as (url, bodies):
        options = {"capabilities": blind, "ocr": Ocr(), "on_degraded": told.append}
        await framework(url, Store().session("c", user="a"), [], **options).say("Read", picture())
    assert (pictures(bodies[0]), [each.key for each in told]) == (0, [UPLOAD])
    assert "SCANNED WORDS" in str(bodies[0])


async def test_runs_that_share_a_session_each_send_their_own_history(framework):
    session = Store().session("c", user="alice")
    async with upstream() as (url, bodies):
        chats = [framework(url, session, []) for _ in range(3)]
        await asyncio.gather(*(chat.say(f"Run {n}", numbered(n)) for n, chat in enumerate(chats)))
    assert sorted(re.findall(r"Run \d", str(bodies))) == ["Run 0", "Run 1", "Run 2"]


async def test_langchain_without_async():
    def shrink(image: ImageAsset) -> Media:
        """Shrink."""
        return Media(image.to_pil_sync().resize((8, 8)))

    async with upstream(("shrink", {"image": UPLOAD})) as (url, bodies):
        agent = LangChainChat(url, Store().session("c", user="alice"), [shrink]).agent
        asked, config = {"messages": [user("Go", picture())]}, {"configurable": {"thread_id": "t"}}
        state = await asyncio.to_thread(agent.invoke, asked, config)
    assert state["messages"][2].text == "[asset:gen_v1_shrink]"
    assert pictures(bodies[1]) == 2


async def test_pydantic_ais_own_forms_of_media_descend_from_the_tools_input():
    async def paint(image: ImageAsset) -> pydantic_ai.ToolReturn:
        made = pydantic_ai.BinaryContent(picture("blue"), media_type="image/png")
        return pydantic_ai.ToolReturn("Painted.", content=["Here:", made])

    session = Store().session("c", user="alice")
    async with upstream(("paint", {"image": UPLOAD})) as (url, bodies):
        await PydanticChat(url, session, [paint]).say("Paint it", picture())
    assert (await session.assets.get("gen_v1_paint")).parents == (UPLOAD,)
    assert pictures(bodies[1]) == 2
