"""What every chat adapter must do, as checks that run against whatever it is connected to.

They judge the form of an answer and never its wit, so a tiny model or a fake server can pass. A
check that needs something which the capabilities rule out passes without a call.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from io import BytesIO
from typing import Any

from multimodal_kit.events import Delta, ResponseEnd, TextDelta
from multimodal_kit.media import wav
from multimodal_kit.messages import (
    Attachment,
    AudioPart,
    DocumentPart,
    Echo,
    GenerateRequest,
    GenerateResponse,
    ImagePart,
    Message,
    ModelSettings,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    ToolSpec,
)
from multimodal_kit.protocols import ModelAdapter
from multimodal_kit.testing.checks import check_request

Check = Callable[[ModelAdapter, ModelSettings], Awaitable[None]]
CONFORMANCE: dict[str, Check] = {}
"""The checks by name, for `pytest.mark.parametrize`."""

_HELLO = Message.user("Say hello.")
_CITY: dict[str, Any] = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
}
_WEATHER = ToolSpec("weather", "Get the weather in a city.", _CITY)
_FOREIGN = Echo(provider="another provider", data={"signature": "not yours"})


async def check_adapter(
    adapter: ModelAdapter, *names: str, settings: ModelSettings | None = None
) -> None:
    """Run the named checks, or all. A failure is an `AssertionError` or the adapter's own error."""
    for name in names or CONFORMANCE:
        try:
            await CONFORMANCE[name](adapter, settings or ModelSettings())
        except Exception as error:
            error.add_note(f"in the conformance check {name!r} of {adapter.id}")
            raise


def _check(function: Check) -> Check:
    CONFORMANCE[function.__name__] = function
    return function


@_check
async def answers_text(adapter: ModelAdapter, settings: ModelSettings) -> None:
    for response in await _generate_and_stream(
        adapter, GenerateRequest([_HELLO], settings=settings)
    ):
        _expect(response.message.text, "the answer has text")
        _expect(response.finish_reason in ("stop", "length"), "it finishes with stop or length")


@_check
async def reports_a_cut_answer(adapter: ModelAdapter, settings: ModelSettings) -> None:
    ask = Message.user("Count from 1 to 200, then write a long story about each number.")
    request = GenerateRequest([ask], settings=replace(settings, max_output_tokens=16))
    for response in await _generate_and_stream(adapter, request):
        _expect(response.finish_reason == "length", "a cut answer finishes with length")


@_check
async def takes_an_untidy_history(adapter: ModelAdapter, settings: ModelSettings) -> None:
    thought = ReasoningPart(text="Another model's thought.", echo=_FOREIGN)
    messages = [
        Message.system("Be brief."),
        Message.system("Be kind."),
        Message.assistant("How can I help?"),
        Message.user("One."),
        Message.user("Two,\u2028二 🙂."),
        Message.assistant(thought),
        Message.user("Are you there?"),
        Message(role="assistant", parts=(thought, TextPart(text="I was ")), interrupted=True),
        Message.assistant(TextPart(text="Yes.", echo=_FOREIGN)),
        Message.system("It is now evening."),
        _HELLO,
    ]
    await _generate_and_stream(adapter, GenerateRequest(messages, settings=settings))


@_check
async def calls_a_tool_and_goes_on(adapter: ModelAdapter, settings: ModelSettings) -> None:
    if not adapter.capabilities.tools:
        return
    ask = Message.user("What is the weather in Oslo? Use the tool.")
    forced = replace(settings, tool_choice="required")
    request = GenerateRequest([ask], tools=[_WEATHER], settings=forced)
    for response in await _generate_and_stream(adapter, request):
        calls = response.message.tool_calls
        _expect(calls and calls[0].name == "weather", "the required tool is called")
        _expect("city" in calls[0].arguments, "its arguments are parsed")
        stored = Message.model_validate_json(response.message.model_dump_json())
        _expect(stored == response.message, "the message survives being saved and loaded")
        messages = [ask, stored, *(Message.tool(call, "Sunny.") for call in calls)]
        await _generate_and_stream(
            adapter, GenerateRequest(messages, tools=[_WEATHER], settings=settings)
        )


@_check
async def takes_foreign_calls(adapter: ModelAdapter, settings: ModelSettings) -> None:
    if not adapter.capabilities.tools:
        return
    calls = [
        ToolCallPart(id="fn.weather:0", name="weather", arguments={"city": "Oslo"}, echo=_FOREIGN),
        ToolCallPart(id="x" * 70, name="weather", malformed='{"city": "Li'),
        ToolCallPart(id="3", name="weather", arguments={"city": "Lima"}),
    ]
    media = _images(adapter, "map")
    messages = [
        Message.user("Compare the weather in Oslo and Lima."),
        Message.assistant(ReasoningPart(text="Ask for both.", echo=_FOREIGN), *calls),
        Message.tool(calls[0], "Sunny.", *(ImagePart(key=key) for key in media)),
        Message.tool(calls[2]),
        Message.system("Use Celsius."),
        Message.tool(calls[1], "The arguments were not JSON.", is_error=True),
    ]
    for more in ([], [_HELLO]):
        await _generate_and_stream(
            adapter, GenerateRequest(messages + more, media, [_WEATHER], settings)
        )


@_check
async def takes_images(adapter: ModelAdapter, settings: ModelSettings) -> None:
    if media := _images(adapter, "photo", "drawing"):
        messages = [
            Message.user("Draw this.", ImagePart(key="photo")),
            Message.assistant(ImagePart(key="drawing", echo=_FOREIGN)),
            Message.user("What colour is your drawing?"),
        ]
        await _generate_and_stream(adapter, GenerateRequest(messages, media, settings=settings))


@_check
async def takes_audio_and_pdfs(adapter: ModelAdapter, settings: ModelSettings) -> None:
    for part, media in (
        (AudioPart(key="file"), Attachment(wav(bytes(32_000), 16_000), "audio/wav", duration=1)),
        (DocumentPart(key="file"), Attachment(_red_square("PDF"), "application/pdf")),
    ):
        if media.mime_type in adapter.capabilities.input_types:
            messages = [Message.user("What is this?", part)]
            await _generate_and_stream(
                adapter, GenerateRequest(messages, {"file": media}, settings=settings)
            )


@_check
async def follows_a_schema(adapter: ModelAdapter, settings: ModelSettings) -> None:
    ask = Message.user("Name the capital of Peru.")
    request = GenerateRequest([ask], settings=settings, output_schema=_CITY)
    for response in await _generate_and_stream(adapter, request):
        _expect("city" in json.loads(response.message.text), "the text follows the schema")


@_check
async def survives_a_closed_stream(adapter: ModelAdapter, settings: ModelSettings) -> None:
    request = GenerateRequest([_HELLO], settings=settings)
    stream: Any = adapter.stream(request)
    await anext(stream)
    await stream.aclose()
    for response in await asyncio.gather(adapter.generate(request), adapter.generate(request)):
        _check_response(adapter, request, response)


async def _generate_and_stream(
    adapter: ModelAdapter, request: GenerateRequest
) -> Sequence[GenerateResponse]:
    """Send the request once whole and once streamed, check both answers, and return them."""
    check_request(request, adapter.capabilities)
    before = repr(request)
    whole = await adapter.generate(request)
    *deltas, end = [event async for event in adapter.stream(request)]
    if not isinstance(end, ResponseEnd):
        raise AssertionError("Expected that a stream ends with ResponseEnd.")
    _expect(all(isinstance(delta, Delta) for delta in deltas), "only deltas come before the end")
    text = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
    kept = end.response.message.text
    _expect(kept in text if request.output_schema else kept == text, "the deltas make the text")
    _expect(repr(request) == before, "the request is left as it was")
    for response in (whole, end.response):
        _check_response(adapter, request, response)
    return whole, end.response


def _check_response(
    adapter: ModelAdapter, request: GenerateRequest, response: GenerateResponse
) -> None:
    message, usage = response.message, response.usage
    _expect(message.role == "assistant", "the answer is an assistant message")
    _expect(response.model == adapter.id, "response.model is the adapter's id")
    _expect({part.key for part in message.media} == set(response.media), "media has its bytes")
    ids = [call.id for old in (*request.messages, message) for call in old.tool_calls]
    _expect(all(ids) and len(set(ids)) == len(ids), "each call has an id of its own")
    if response.finish_reason in ("stop", "tool_calls"):
        called = response.finish_reason == "tool_calls"
        _expect(called == bool(message.tool_calls), "calls finish with tool_calls, and only they")
    _expect(usage.input_tokens != 0, "unknown usage is None, not zero")
    _expect(usage.cached_tokens <= (usage.input_tokens or 0), "input_tokens includes the cache")
    _expect(usage.reasoning_tokens <= (usage.output_tokens or 0), "output includes reasoning")


def _expect(condition: object, claim: str) -> None:
    if not condition:
        raise AssertionError(f"Expected that {claim}.")


def _images(adapter: ModelAdapter, *keys: str) -> dict[str, Attachment]:
    for name in ("png", "jpeg", "webp"):
        if f"image/{name}" in adapter.capabilities.input_types:
            return dict.fromkeys(keys, Attachment(_red_square(name), f"image/{name}", None, 64, 64))
    return {}


def _red_square(file_format: str) -> bytes:
    from PIL import Image

    file = BytesIO()
    Image.new("RGB", (64, 64), "red").save(file, file_format)
    return file.getvalue()
