"""Provider-side tools, citations and batches at the real services, for whoever has keys.

LIVE_MODELS="openai:gpt-6-luna bedrock:anthropic.claude-haiku-4-5" pytest -m live tests/adapters/chat
"""

import os

import pytest

from multimodal_kit import (
    Agent,
    CodeExecution,
    DocumentPart,
    Media,
    Message,
    ModelSettings,
    Store,
    WebSearch,
)
from multimodal_kit.adapters import resolve_model
from multimodal_kit.messages import View
from tests.adapters.chat.test_batches import Place, weather
from tests.adapters.chat.test_provider_tools import CSV, pdf, streamed

pytestmark = pytest.mark.live
MODELS = os.environ.get("LIVE_MODELS", "").split()


def those(has):
    return [name for name in MODELS if has(resolve_model(name))]


@pytest.mark.parametrize("name", those(lambda m: "web_search" in m.capabilities.provider_tools))
async def test_a_search_is_cited_and_the_session_moves_to_every_model(name):
    agent = Agent(name, tools=[WebSearch()])
    reply, events = await streamed(agent, "Search for today's weather in 東京. Answer in Japanese.")
    assert reply.usage.web_searches
    assert reply.citations
    assert all(each.url and reply.text[each.start : each.end] for each in reply.citations)
    assert "provider_tool_finished" in {event.type for event in events}
    for other in (agent, *map(Agent, MODELS)):
        assert (await other.run("Say OK.", session=reply.session)).finish_reason == "stop"


@pytest.mark.parametrize("name", those(lambda m: "code_execution" in m.capabilities.provider_tools))
async def test_code_reads_a_file_and_its_plot_comes_back(name):
    agent, data = Agent(name, tools=[CodeExecution()]), Media(CSV, filename="data.csv")
    reply = await agent.run("With code, sum the values and give me a bar chart as a PNG.", data)
    assert ("100" in reply.text, "sandbox:" in reply.text) == (True, False)
    assert ("image", ("user_upload_001",)) in [(a.kind, a.parents) for a in reply.assets]
    assert "50" in (await agent.run("And their mean?", session=reply.session)).text
    for asset in await reply.session.assets.list():
        assert not (await reply.session.assets.delete(asset.key)).pending


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("name", those(lambda m: m.api == "anthropic"))
async def test_a_page_is_cited_by_its_own_number(name, as_text):
    session = Store().new_session()
    report = await session.assets.add(pdf(9))
    pages = DocumentPart(key=report.key, view=View(pages=(4, 7), as_text=as_text))
    await session.append(Message.user(pages, "Quote the sentence with a 7 in it, citing it."))
    reply = await Agent(name).run(session=session)
    assert (report.key, 7) in [(each.key, each.page) for each in reply.citations]


@pytest.mark.parametrize("name", those(lambda m: m.api == "openai-responses" and m.preset.files))
async def test_responses_draws_a_picture(name):
    tools = [{"type": "image_generation", "quality": "low"}]
    agent = Agent(name, settings=ModelSettings(provider_options={"openai": {"tools": tools}}))
    reply = await agent.run("Draw a red circle.")
    assert [asset.kind for asset in reply.assets] == ["image"]
    assert (await agent.run("What colour is it?", session=reply.session)).finish_reason == "stop"


@pytest.mark.timeout(50 * 3600)
@pytest.mark.parametrize("name", those(lambda m: m.preset.batches))
async def test_a_batch_with_a_tool_round(name, tmp_path):
    agent = Agent(name, tools=[weather], output_type=Place)
    inputs = [["Name the capital of Peru."], ["Get the weather in Oslo, then name that city."]]
    async with Store(tmp_path) as store:
        rows = await agent.map("", inputs, store=store, batch=True)
    assert [row.get("city") for row in rows] == ["Lima", "Oslo"]
