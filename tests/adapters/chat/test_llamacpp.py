"""The three APIs that a real llama.cpp server serves."""

from dataclasses import replace

import pytest

from multimodal_kit.adapters import Anthropic, OpenAIChat, OpenAIResponses
from multimodal_kit.errors import AuthenticationError, MediaRejectedError, ProviderOverflowError
from multimodal_kit.messages import (
    Attachment,
    GenerateRequest,
    ImagePart,
    Message,
    ModelSettings,
    ToolSpec,
)
from multimodal_kit.testing import CONFORMANCE, call, check_adapter
from tests.local.models import sample, tool_template_model, vision_model  # noqa: F401

pytestmark = pytest.mark.model
every_api = pytest.mark.parametrize("api", [OpenAIChat, OpenAIResponses, Anthropic])
SETTINGS = ModelSettings(temperature=0, max_output_tokens=40)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


async def connect(api, model, **options):
    await model.start()
    options = {"base_url": model.base_url, "api_key": model.api_key, "max_retries": 0, **options}
    return api("smol", provider="llamacpp", capabilities=model.capabilities, **options)


def weather_request():
    """A model this small calls a tool only after it has seen that done."""
    messages = []
    for number, city in enumerate(("Paris", "Rome")):
        made = call("weather", city=city).model_copy(update={"id": f"call_{number}"})
        messages += [Message.user(f"Weather in {city}?"), Message.assistant(made)]
        messages += [Message.tool(made, "Sunny"), Message.assistant("It is sunny.")]
    return GenerateRequest(
        [*messages, Message.user("Weather in Oslo?")],
        tools=[ToolSpec("weather", "Get the weather.", CITY)],
        settings=replace(SETTINGS, tool_choice="required"),
    )


async def both_ways(adapter, request):
    whole = await adapter.generate(request)
    return whole, [event async for event in adapter.stream(request)][-1].response


@every_api
async def test_it_conforms(api, request):
    # The model is too small to call a tool unprompted, or to follow a schema that is not enforced.
    beyond = {"calls_a_tool_and_goes_on", "" if api is OpenAIChat else "follows_a_schema"}
    adapter = await connect(api, request.getfixturevalue("tool_template_model"))
    await check_adapter(adapter, *(n for n in CONFORMANCE if n not in beyond), settings=SETTINGS)


@every_api
async def test_real_tool_calls_arrive(api, request):
    adapter = await connect(api, request.getfixturevalue("tool_template_model"))
    for response in await both_ways(adapter, weather_request()):
        made = response.message.tool_calls[0]
        assert (made.name, made.arguments) == ("weather", {"city": "Oslo"})
        assert response.usage.input_tokens > 100


@every_api
async def test_a_picture_is_seen(api, request):
    adapter = await connect(api, request.getfixturevalue("vision_model"))
    ask = Message.user(ImagePart(key="a"), "What kind of document is this?")
    asked = GenerateRequest([ask], {"a": sample("receipt.jpg")}, settings=SETTINGS)
    for response in await both_ways(adapter, asked):
        assert "receipt" in response.message.text.lower()


@every_api
async def test_real_failures_are_typed(api, request):
    model = request.getfixturevalue("vision_model")
    adapter = await connect(api, model)
    with pytest.raises(ProviderOverflowError):
        await adapter.generate(GenerateRequest([Message.user("word " * 20_000)]))
    broken = {"a": Attachment(b"not a picture", "image/png")}
    with pytest.raises(MediaRejectedError):
        await adapter.generate(GenerateRequest([Message.user(ImagePart(key="a"))], broken))
    with pytest.raises(AuthenticationError):
        await (await connect(api, model, api_key="wrong")).generate(weather_request())
