"""Traffic recorded from the real local server, so these run with no model.

A request must equal the recorded one. To record again, delete the cassette and run with RECORD=1.
"""

import json
import os
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import vcr

from multimodal_kit.adapters import OpenAIChat
from multimodal_kit.errors import ProviderOverflowError
from multimodal_kit.events import TextDelta
from multimodal_kit.messages import GenerateRequest, Message
from tests.adapters.chat.test_llamacpp import CITY, SETTINGS, both_ways, weather_request
from tests.local.models import tool_template_model  # noqa: F401

BASE_URL = "http://localhost:8080"


def without_port_or_key(request):
    request.uri, request.headers = BASE_URL + urlsplit(request.uri).path, {}
    return request


@pytest.fixture
def recorded(request):
    @asynccontextmanager
    async def use(name):
        address = {"base_url": BASE_URL, "api_key": ""}
        if recording := os.environ.get("RECORD"):
            model = request.getfixturevalue("tool_template_model")
            await model.start()
            address = {"base_url": model.base_url, "api_key": model.api_key}
        with vcr.use_cassette(
            str(Path(__file__).with_name("cassettes") / f"{name}.yaml"),
            record_mode="once" if recording else "none",
            match_on=["method", "uri", "body"],
            before_record_request=without_port_or_key,
        ):
            yield OpenAIChat("smol", provider="llamacpp", **address)

    return use


async def test_text_is_the_same_streamed_and_whole(recorded):
    request = GenerateRequest([Message.user("What is the capital of France?")], settings=SETTINGS)
    async with recorded("text") as adapter:
        whole = await adapter.generate(request)
        *deltas, end = [event async for event in adapter.stream(request)]
    assert "Paris" in whole.message.text
    assert "".join(d.text for d in deltas if isinstance(d, TextDelta)) == whole.message.text
    assert end.response.usage.total_tokens == whole.usage.total_tokens
    assert end.response.usage.cached_tokens > 0


async def test_a_tool_call(recorded):
    async with recorded("tool_call") as adapter:
        for response in await both_ways(adapter, weather_request()):
            assert response.message.tool_calls[0].arguments == {"city": "Oslo"}


async def test_a_schema(recorded):
    ask = Message.user("What is the capital of Peru?")
    async with recorded("schema") as adapter:
        answer = await adapter.generate(
            GenerateRequest([ask], settings=SETTINGS, output_schema=CITY)
        )
    assert json.loads(answer.message.text).keys() == {"city"}


async def test_an_overflow(recorded):
    async with recorded("overflow") as adapter:
        with pytest.raises(ProviderOverflowError):
            await adapter.generate(GenerateRequest([Message.user("7" * 9000)]))
