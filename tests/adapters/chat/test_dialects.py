"""What is particular to each API and provider."""

import base64
import gc
import json
import random
import time
import wave
import weakref
from io import BytesIO
from typing import Annotated, Literal

import httpx
import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from multimodal_kit import adapters, errors
from multimodal_kit.events import AudioDelta
from multimodal_kit.messages import (
    Attachment,
    Echo,
    GenerateRequest,
    ImagePart,
    Message,
    ModelSettings,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolSpec,
)
from tests.adapters.chat.fakes import FAKES, KEY, Chat, Google, Messages, Responses, client, sse

ASK = Message.user("Hello")
TOOL = ToolSpec("draw", "Draw.", {"type": "object", "properties": {}})
PNG = {"a": Attachment(b"png", "image/png")}
CALLS = [ToolCallPart(id=f"call_{n}", name="draw") for n in range(2)]
ROUND = [
    ASK,
    Message.assistant(*CALLS),
    Message.tool(CALLS[0], "Drawn.", ImagePart(key="a")),
    Message.tool(CALLS[1], "No ink.", is_error=True),
]


async def sent(server, messages=(ASK,), *, schema=None, tools=(), **settings):
    request = GenerateRequest(messages, PNG, tools, ModelSettings(**settings), output_schema=schema)
    server.response = await server.adapter.generate(request)
    return server.body


async def streamed(*deltas, messages=(ASK,), **request):
    body = sse(*({"choices": [{"delta": delta}]} for delta in deltas), "[DONE]")
    http = client(lambda _: httpx.Response(200, content=body))
    adapter = adapters.OpenAIChat("gpt-audio", api_key=KEY, http_client=http)
    *events, end = [event async for event in adapter.stream(GenerateRequest(messages, **request))]
    return events, end.response


async def test_a_tools_image_goes_where_each_api_allows():
    messages = (await sent(Chat(), ROUND))["messages"]
    assert [message["role"] for message in messages[2:]] == ["tool", "tool", "user"]
    assert messages[3]["content"] == "Error: No ink."
    assert messages[4]["content"][1]["image_url"]["url"] == "data:image/png;base64,cG5n"
    assert (await sent(Responses(), ROUND))["input"][3]["output"][1]["type"] == "input_image"
    results = (await sent(Messages(), ROUND))["messages"][2]["content"]
    assert (results[0]["content"][1]["type"], results[1]["is_error"]) == ("image", True)
    new, old = [(await sent(Google(m), ROUND))["contents"] for m in (None, "gemini-2.5-flash")]
    assert "inlineData" in new[2]["parts"][0]["functionResponse"]["parts"][0]
    assert "inlineData" in old[3]["parts"][1]


@pytest.mark.parametrize("fake", FAKES)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_is_freed_without_the_garbage_collector(fake, stream):
    adapter, request = fake().adapter, GenerateRequest(ROUND, PNG, [TOOL])
    gc.disable()
    try:
        if stream:
            assert [event async for event in adapter.stream(request)]
        else:
            await adapter.generate(request)
        alive = weakref.ref(request)
        del request
        assert alive() is None
    finally:
        gc.enable()


async def test_mistral_gets_its_own_dialect():
    server = Chat("mistral-small", provider="mistral")
    body = await sent(server, ROUND, max_output_tokens=9)
    assert body.keys() == {"model", "messages", "max_tokens"}
    assert [m["role"] for m in body["messages"][2:]] == ["tool", "tool", "assistant", "user"]
    assert [len(m["tool_call_id"]) for m in body["messages"][2:4]] == [9, 9]


@pytest.mark.parametrize("fake", [Chat, Responses, Google])
async def test_nothing_is_stored_unless_provider_options_say_so(fake):
    server = fake()
    assert (await sent(server))["store"] is False
    server.check = lambda body: None
    options = {server.adapter.preset.name: {"store": None, "seed": 1}, "other": {"top_k": 1}}
    body = await sent(server, provider_options=options)
    assert body.keys() & {"store", "seed", "top_k"} == {"seed"}


async def test_prompt_caching_is_asked_for():
    body = await sent(Messages(), [Message.system("Rules."), *ROUND], tools=[TOOL])
    assert "cache_control" in body["system"][-1]
    assert "cache_control" in body["messages"][-1]["content"][-1]
    assert "cache_control" not in json.dumps(await sent(Messages(cache=False)))
    resold = Chat("anthropic/claude-haiku-4.5", provider="openrouter")
    resold.check = lambda body: None
    assert "cache_control" in await sent(resold)


async def test_anthropic_thinks_as_each_model_allows():
    binding = (await sent(Messages()))["thinking"]["block_binding"]
    assert binding == {"prefix_mismatch_behavior": "drop_block"}
    old = Messages("claude-haiku-4-5")
    body = await sent(old, reasoning_effort="high", max_output_tokens=4000, temperature=0)
    assert (body["thinking"]["budget_tokens"], "temperature" in body) == (3000, False)
    assert "thinking" not in await sent(old, ROUND, reasoning_effort="high")
    assert (await sent(old, temperature=0))["temperature"] == 0


@pytest.mark.parametrize(
    ("model", "effort", "temperature"),
    [("gpt-4o", None, 0), ("o3", "low", None), ("gpt-5", "minimal", None), ("gpt-5.2", "none", 0)],
)
async def test_openai_models_get_only_settings_that_they_take(model, effort, temperature):
    body = await sent(Chat(model), reasoning_effort="none", temperature=0)
    assert (body.get("reasoning_effort"), body.get("temperature")) == (effort, temperature)


class Cat(BaseModel):
    kind: Literal["cat"]
    title: str = Field("Tom", max_length=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    boss: Cat = Field(description="Who rules.")
    rooms: int | None = Field(None, ge=1)


class Tree(BaseModel):
    branches: list["Tree"]


class Loose(BaseModel):
    counts: dict[str, int]


async def test_a_schema_is_closed_for_providers_that_enforce_only_those():
    strict = (await sent(Chat(), schema=Home.model_json_schema(), tools=[TOOL]))["response_format"]
    config = (await sent(Messages(), schema=Home.model_json_schema()))["output_config"]
    assert strict["json_schema"]["strict"]
    cat = {"kind": "cat", "title": "Kit"}
    for schema in (strict["json_schema"]["schema"], config["format"]["schema"]):
        jsonschema.validate({"pets": [cat, {"kind": "dog"}], "boss": cat, "rooms": None}, schema)
        assert not any(f'"{key}":' in json.dumps(schema) for key in ("oneOf", "minimum", "default"))
        assert schema["$defs"]["Cat"]["additionalProperties"] is False
        assert "maxLength: 9" in schema["$defs"]["Cat"]["properties"]["title"]["description"]
    loose = (await sent(Chat(), schema=Loose.model_json_schema()))["response_format"]
    assert loose["json_schema"] == {"name": "answer", "schema": Loose.model_json_schema()}


@pytest.mark.parametrize(
    ("server", "output", "tools"),
    [
        (lambda: Messages(), Tree, []),
        (lambda: Messages(), Loose, []),
        (lambda: Google("gemini-2.5-flash"), Home, [TOOL]),
        (lambda: Chat("x", provider="groq"), Home, [TOOL]),
        (lambda: Chat("x", provider="deepseek"), Home, []),
    ],
)
async def test_a_schema_that_cannot_be_enforced_goes_in_the_prompt(server, output, tools):
    server = server()
    text = json.dumps(await sent(server, schema=output.model_json_schema(), tools=tools))
    assert "JSON Schema:" in text
    assert "json_schema" not in text
    assert "responseJsonSchema" not in text
    assert server.response.message.text == '{"city": "Lima"}'


async def test_speech_streams_in_whole_samples_and_returns_by_its_id():
    pieces = [{"data": base64.b64encode(data).decode()} for data in (b"abc", b"d", b"ef")]
    about = {"id": "audio_1", "transcript": "Hi.", "expires_at": int(time.time()) + 3600}
    events, response = await streamed(*({"audio": audio} for audio in (about, *pieces)))
    assert [e.data for e in events if isinstance(e, AudioDelta)] == [b"ab", b"cd", b"ef"]
    with wave.open(BytesIO(response.media["output_1"].data)) as file:
        assert (file.getframerate(), file.readframes(9)) == (24_000, b"abcdef")
    server = Chat("gpt-audio")
    messages, wanted = [ASK, response.message, ASK], ["text", "audio"]
    await server.adapter.generate(
        GenerateRequest(messages, response.media, output_modalities=wanted)
    )
    assert server.body["audio"] == {"voice": "alloy", "format": "wav"}
    assert server.body["messages"][1]["audio"] == {"id": "audio_1"}


async def test_gemini_is_asked_for_speech_and_images():
    speech = (await sent(Google("gemini-3.8-flash-tts"), voice="Puck"))["generationConfig"]
    assert (speech["responseModalities"], "Puck" in str(speech)) == (["AUDIO"], True)
    drawing = (await sent(Google("gemini-2.5-flash-image")))["generationConfig"]
    assert drawing["responseModalities"] == ["TEXT", "IMAGE"]


@pytest.mark.parametrize("stream", [False, True])
async def test_large_media_arrives_whole_and_in_order(stream):
    image, pcm = (random.Random(seed).randbytes(1_500_000) for seed in (1, 2))
    parts = [
        {"inlineData": {"mimeType": mime_type, "data": base64.b64encode(data).decode()}}
        for mime_type, data in (("image/png", image), ("audio/pcm", pcm))
    ]
    content = {"parts": [*parts, {"text": "Done."}]}
    body = {"candidates": [{"content": content, "finishReason": "STOP"}]}
    wire = sse(body) if stream else json.dumps(body).encode()

    async def chunks():
        for start in range(0, len(wire), 65_536):
            yield wire[start : start + 65_536]

    adapter = Google(http_client=client(lambda _: httpx.Response(200, content=chunks()))).adapter
    if stream:
        sound, words, end = [event async for event in adapter.stream(GenerateRequest([ASK]))]
        assert (sound.data == pcm, words.text) == (True, "Done.")
    response = end.response if stream else await adapter.generate(GenerateRequest([ASK]))
    drawn, spoken = response.media.values()
    assert (drawn.data == image, spoken.data.endswith(pcm)) == (True, True)
    assert (spoken.duration, response.message.text) == (31.25, "Done.")


async def test_an_image_that_comes_as_a_link_is_an_error_and_not_an_empty_file():
    with pytest.raises(errors.ProviderError, match="cannot read"):
        await streamed({"images": [{"image_url": {"url": "https://files.test/a.png?sig=1"}}]})


def piece(arguments, name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("", "f", index=0), piece('{"n":2}', "f", index=1), piece('{"n":1}', index=0)],
        [piece('{"n":1}', "f", index=0, id="a"), piece('{"n":2}', "f", index=0, id="b")],
        [piece('{"n":1}', "f"), piece('{"n"', "f"), piece(":2}", "f")],
        [piece({"n": 1}, "f", index=0, id="call_0"), piece({"n": 2}, "f", index=1, id="call_0")],
    ],
)
async def test_calls_are_told_apart_however_a_server_numbers_them(pieces):
    _, response = await streamed(*pieces, messages=ROUND, media=PNG)
    calls = response.message.tool_calls
    assert [call.arguments for call in calls] == [{"n": 1}, {"n": 2}]
    assert len({call.id for call in [*calls, *CALLS]}) == 4


@pytest.mark.parametrize("text", ['{"n": ', "[1]", '{"n": NaN}'])
async def test_arguments_that_are_no_json_object_are_kept_as_malformed(text):
    (call,) = (await streamed(piece(text, "f")))[1].message.tool_calls
    assert (call.arguments, call.malformed) == ({}, text)


@pytest.mark.parametrize("body", [b"", b"<html>Sign in</html>", b"{}", b"[]", b"data: 7\n\n"])
@pytest.mark.parametrize("fake", FAKES)
async def test_nonsense_under_a_200_is_a_provider_error(fake, body):
    adapter = fake(http_client=client(lambda _: httpx.Response(200, content=body))).adapter
    for attempt in (adapter.generate, lambda request: anext(adapter.stream(request))):
        with pytest.raises(errors.ProviderError):
            await attempt(GenerateRequest([ASK]))


@pytest.mark.parametrize("fake", FAKES)
async def test_missing_bytes_are_named(fake):
    with pytest.raises(errors.ConfigurationError, match="'lost'"):
        await sent(fake(), [Message.user(ImagePart(key="lost"))])


FOREIGN = Echo(provider="other", data={"signature": "not yours"})
CONTENT = [TextPart(text="Words."), TextPart(text=" "), ImagePart(key="a")]
SPOKEN = [*CONTENT, ReasoningPart(text="Hm", echo=FOREIGN), TextPart(text="", echo=FOREIGN)]


@st.composite
def histories(draw):
    messages = []
    for number in range(draw(st.integers(1, 6))):
        role = draw(st.sampled_from(["system", "user", "assistant"]))
        choices = {"system": CONTENT[:2], "user": CONTENT, "assistant": SPOKEN}[role]
        parts = draw(st.lists(st.sampled_from(choices), max_size=3))
        count = draw(st.integers(0, 3)) if role == "assistant" else 0
        calls = [ToolCallPart(id=f"{number}:{n}", name="draw") for n in range(count)]
        messages.append(Message(role=role, parts=(*parts, *calls)))
        for call in draw(st.permutations(calls)):
            messages += draw(st.lists(st.just(Message.system("Note.")), max_size=1))
            messages.append(
                Message.tool(call, *draw(st.lists(st.sampled_from(CONTENT), max_size=2)))
            )
    return messages


@pytest.mark.parametrize("fake", FAKES)
@given(messages=histories())
async def test_any_history_becomes_a_valid_request_with_all_its_images(fake, messages):
    body = await sent(fake(), messages, tools=[TOOL])
    assert json.dumps(body).count("cG5n") == sum(len(message.media) for message in messages)
