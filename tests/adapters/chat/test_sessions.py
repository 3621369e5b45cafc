"""The adapters under a real agent and store."""

import json
from itertools import cycle, islice

import httpx
import pytest
from PIL import Image
from pydantic import BaseModel

from multimodal_kit import Agent, ContextPolicy, ImageAsset, Media, ProviderError, Store
from multimodal_kit.messages import ModelSettings
from tests.adapters.chat.fakes import FAKES, Google, Messages, client, sse


async def rotate(image: ImageAsset, degrees: int) -> Media:
    """Rotate an image."""
    return Media((await image.to_pil()).rotate(degrees))


def photo(number):
    return Image.new("RGB", (640, 480), (number * 20, 90, 200))


async def test_one_session_moves_between_all_four_apis(tmp_path):
    """Each fake checks every request. The store is opened anew for each turn."""
    servers = [fake() for fake in FAKES]
    settings, policy = (
        ModelSettings(reasoning_effort="low"),
        ContextPolicy(max_media_tokens=1500, recall=False),
    )
    for number, server in enumerate(islice(cycle(servers), 12), start=1):
        key = f"user_upload_{number:03}"
        server.calls = [("rotate", {"image": key, "degrees": turn}) for turn in (10, 20)]
        agent = Agent(server.adapter, tools=[rotate], settings=settings, context_policy=policy)
        async with Store(tmp_path) as store:
            session = store.session("tour", user="ann")
            if number % 3:
                reply = await agent.run("Tilt this.", photo(number), session=session)
            else:
                async with agent.stream("Tilt this.", photo(number), session=session) as events:
                    reply = [event async for event in events][-1].reply
            assert (reply.text, len(reply.assets)) == ("Hello there.", 2)
            assert reply.usage.cost > 0
        images = json.dumps(server.body).count("image/")
        assert 3 <= images <= 8  # this turn's three, and a window that has moved
    for server in servers[1:]:  # Chat Completions has no signatures
        assert json.dumps(server.body).count(server.signature) == 5
    assert "drop_block" in json.dumps(servers[FAKES.index(Messages)].body)


@pytest.mark.parametrize("fake", FAKES)
async def test_a_typed_output_comes_after_tools(fake):
    class Place(BaseModel):
        city: str

    server = fake()
    server.calls = [("rotate", {"image": "user_upload_001", "degrees": 10})]
    reply = await Agent(server.adapter, tools=[rotate], output_type=Place).run("Where?", photo(1))
    assert reply.output == Place(city="Lima")


@pytest.mark.parametrize("fake", FAKES[1:])
async def test_an_asset_is_uploaded_once_and_erased_with_its_key(fake):
    server = fake(upload=True)
    agent = Agent(server.adapter)
    reply = await agent.run("Look.", photo(1))
    await agent.run("Look again.", session=reply.session)
    assert server.uploads == 1
    assert next(iter(server.files)) in json.dumps(server.body)
    await reply.session.assets.delete("user_upload_001")
    assert not server.files


def giving_up(times):
    """Gemini, which bills 1,000 tokens for each of its first answers and then gives it up."""
    failures = iter(range(times))

    def handle(request):
        if next(failures, None) is None:
            return server.handle(request)
        body = {
            "candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}],
            "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 7},
        }
        streamed = "alt=sse" in str(request.url)
        return httpx.Response(200, content=sse(body) if streamed else json.dumps(body))

    server = Google(http_client=client(handle), max_retries=1)
    return server.adapter


async def test_an_attempt_that_is_retried_is_counted():
    agent = Agent(giving_up(1))
    async with Agent(giving_up(1)).stream("Hello") as events:
        streamed = [event async for event in events][-1].reply
    plain = await agent.run("Hello")
    later = await agent.run("Hello")
    for reply in (streamed, plain):
        assert (reply.usage.input_tokens, reply.usage.output_tokens) == (2000, 107)
        assert reply.usage.cost > later.usage.cost


async def test_every_failed_attempt_is_in_the_errors_usage():
    with pytest.raises(ProviderError) as caught:
        await Agent(giving_up(2)).run("Hello")
    assert (caught.value.usage.input_tokens, caught.value.usage.output_tokens) == (2000, 14)


async def test_a_retry_does_not_make_the_history_seem_longer():
    estimates = []
    for model in (giving_up(0), giving_up(1)):
        reply = await Agent(model).run("word " * 800)
        request = await reply.session.prepare(model, policy=ContextPolicy(max_input_tokens=4000))
        estimates.append(request.estimated_tokens)
    assert estimates[0] == pytest.approx(estimates[1], rel=0.05)
