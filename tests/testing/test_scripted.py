from io import BytesIO

import pytest
from PIL import Image

from multimodal_kit import errors
from multimodal_kit.messages import (
    Attachment,
    Capabilities,
    GenerateRequest,
    GenerateResponse,
    ImagePart,
    Message,
    ToolSpec,
)
from multimodal_kit.testing import ScriptedModel, call, check_adapter, check_request

HELLO = Message.user("Hello")
ASK = GenerateRequest([HELLO])
CALL = call("add", a=1)


def looking(*, count=1, mime_type="image/png"):
    file = BytesIO()
    Image.new("RGB", (300, 200)).save(file, "png")
    message = Message.user(*[ImagePart(key="a")] * count)
    return GenerateRequest([message], {"a": Attachment(file.getvalue(), mime_type)})


async def test_every_kind_of_step_is_played_in_order():
    async def echo(request):
        return request.messages[-1].text

    cut = GenerateResponse(Message.assistant("Cu"), finish_reason="length")
    model = ScriptedModel("One", [CALL, CALL], echo, cut, errors.RateLimitError("Slow down"))
    text, calls, echoed, short = [await model.generate(ASK) for _ in range(4)]
    assert (text.message.text, text.model, echoed.message.text) == ("One", model.id, "Hello")
    assert (calls.finish_reason, short.finish_reason) == ("tool_calls", "length")
    assert len({made.id for made in calls.message.tool_calls}) == 2
    with pytest.raises(errors.RateLimitError):
        await model.generate(ASK)
    with pytest.raises(AssertionError, match="repeat=True"):
        await model.generate(ASK)
    assert model.requests == [ASK] * 6


async def test_it_streams_word_by_word_and_can_repeat():
    model = ScriptedModel("Two  words\n", repeat=True)
    for _ in range(2):
        *deltas, end = [event async for event in model.stream(ASK)]
        assert [delta.text for delta in deltas] == ["Two", "  words", "\n"]
        assert end.response.usage.total_tokens > 0


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([Message.system("Rules")], "no message"),
        ([Message.user(" ")], "empty"),
        ([Message.user(CALL)], "user message with a tool_call"),
        ([Message.user(ImagePart(key="a"))], "bytes are not"),
        ([HELLO, Message.assistant(CALL)], "no result"),
        ([HELLO, Message.assistant(CALL), HELLO], "before the result"),
        ([HELLO, Message.tool(CALL, "1")], "no open call"),
        ([HELLO, *[Message.assistant(CALL), Message.tool(CALL, "1")] * 2], "used before"),
    ],
)
async def test_an_invalid_history_is_refused(messages, words):
    with pytest.raises(errors.ProviderError, match=words):
        await ScriptedModel("Unsaid").generate(GenerateRequest(messages))


@pytest.mark.parametrize(
    ("asked", "limits", "kind"),
    [
        (looking(), {"input_types": frozenset()}, errors.MediaRejectedError),
        (looking(mime_type="image/jpeg"), {}, errors.MediaRejectedError),
        (looking(count=2), {"max_images": 1}, errors.MediaRejectedError),
        (looking(count=2), {"many_images": (1, 299)}, errors.MediaRejectedError),
        (looking(), {"max_image_bytes": 10}, errors.MediaRejectedError),
        (looking(), {"max_request_bytes": 10}, errors.ProviderOverflowError),
        (looking(), {"context_tokens": 79}, errors.ProviderOverflowError),
        (GenerateRequest([HELLO], output_modalities=["audio"]), {}, errors.ProviderError),
        (GenerateRequest([HELLO], tools=[ToolSpec("a b", "", {})]), {}, errors.ProviderError),
    ],
)
def test_what_is_beyond_the_capabilities_is_refused(asked, limits, kind):
    with pytest.raises(kind):
        check_request(asked, Capabilities(**limits))


async def test_the_conformance_suite_catches_a_faulty_adapter():
    class Stutters(ScriptedModel):
        async def stream(self, request):
            async for event in super().stream(request):
                yield event
                if hasattr(event, "text"):
                    yield event

    await check_adapter(ScriptedModel("Hi", repeat=True), "answers_text", "takes_images")
    with pytest.raises(AssertionError, match="deltas make the text"):
        await check_adapter(Stutters("Hi", repeat=True))


@pytest.mark.parametrize("reason", ["length", "refusal", "unknown"])
async def test_a_scripted_call_keeps_a_reason_that_stops_it_from_running(reason):
    model = ScriptedModel(GenerateResponse(Message.assistant(call("pay")), finish_reason=reason))
    response = await model.generate(GenerateRequest([Message.user("Pay")]))
    assert response.finish_reason == reason
