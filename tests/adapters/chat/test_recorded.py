"""Real responses, from ../shared/recorded, however the network cuts them."""

import json
import random
import re

import httpx
import pytest

from multimodal_kit import adapters, errors
from multimodal_kit.events import ResponseEnd, TextDelta
from multimodal_kit.messages import GenerateRequest, Message
from tests.adapters.chat.fakes import KEY, client

APIS = {
    "openai-chat": "OpenAIChat",
    "openai-responses": "OpenAIResponses",
    "anthropic": "Anthropic",
    "gemini": "Gemini",
}
ASK = Message.user("Hello")


@pytest.fixture(scope="module")
def recordings(shared):
    index = json.loads((shared / "recorded/index.json").read_text(encoding="utf-8"))
    return {
        entry["file"]: {**entry, "body": (shared / "recorded" / entry["file"]).read_bytes()}
        for entry in index
    }


def serving(entry, chunks, sent=None):
    async def body():
        for chunk in chunks:
            yield chunk

    def handle(request):
        if sent is not None:
            sent.append(json.loads(request.content))
        headers = {"content-type": entry["content_type"], **entry["extra"].get("retry_headers", {})}
        return httpx.Response(entry["status"], headers=headers, content=body())

    options = {"api_key": KEY, "base_url": "https://a.test/v1", "max_retries": 0}
    return getattr(adapters, APIS[entry["api"]])("model", http_client=client(handle), **options)


async def play(entry, chunks=None, *, stream=None, messages=(ASK,), sent=None):
    """The streamed text, and the response or the error."""
    adapter, text = serving(entry, chunks or [entry["body"]], sent), ""
    try:
        if not (stream or entry["file"].endswith(".sse")):
            response = await adapter.generate(GenerateRequest(messages))
            return response.message.text, response
        async for event in adapter.stream(GenerateRequest(messages)):
            text += event.text if isinstance(event, TextDelta) else ""
        assert isinstance(event, ResponseEnd)
    except errors.ProviderError as error:
        return text, error
    return text, event.response


def chunkings(body):
    yield [body]
    if len(body) < 12_000:
        yield [body[at : at + 1] for at in range(len(body))]
    for seed in range(2):
        cuts = sorted(random.Random(seed).sample(range(len(body)), min(len(body) // 3, 1000)))
        yield [body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("api", APIS)
async def test_every_recording_decodes_in_any_chunking(recordings, api):
    entries = [entry for entry in recordings.values() if entry["api"] == api]
    assert len(entries) > 10
    for entry in entries:
        expect, name = entry["expect"], entry["file"]
        for chunks in chunkings(entry["body"]):
            text, outcome = await play(entry, chunks)
            assert isinstance(outcome, Exception) == expect["error"], (name, outcome)
            assert text == expect["text"] + entry["extra"].get("refusal", ""), name
            usage = outcome.usage
            counts = (usage.input_tokens, usage.output_tokens) if usage else (None, None)
            assert counts == (expect["input_tokens"], expect["output_tokens"]), name
            if not expect["error"]:
                calls = outcome.message.tool_calls
                assert outcome.message.text == text, name
                found = [{"name": call.name, "arguments": call.arguments} for call in calls]
                assert found == expect["tool_calls"], name
                assert len({call.id for call in calls} - {""}) == len(calls), name
                assert (outcome.finish_reason == "tool_calls") == bool(calls), name
                assert len(outcome.media) == len(entry["extra"].get("media", ())), name


async def test_a_stream_that_is_cut_is_never_a_wrong_answer(recordings):
    for name, entry in recordings.items():
        if name.endswith(".sse") and not entry["expect"]["error"]:
            _, whole = await play(entry)
            for cut in random.Random(1).sample(range(1, len(entry["body"])), 8):
                _, outcome = await play(entry, [entry["body"][:cut]])
                if not isinstance(outcome, errors.ProviderConnectionError):
                    assert outcome.message.text == whole.message.text, (name, cut)
                    assert outcome.finish_reason == whole.finish_reason, (name, cut)


async def test_a_server_that_answers_a_stream_with_plain_json_is_understood(recordings):
    for name, entry in recordings.items():
        if name.endswith(".json"):
            text, outcome = await play(entry, stream=True)
            assert text == entry["expect"]["text"], name
            assert isinstance(outcome, Exception) == entry["expect"]["error"], name


@pytest.mark.parametrize(
    ("name", "kind", "retryable", "retry_after"),
    [
        ("anthropic/anthropic-error-400-too-long.json", "ProviderOverflowError", False, None),
        ("anthropic/anthropic-error-404.json", "ProviderError", False, None),
        ("gemini/google-error-400-bad-key.json", "AuthenticationError", False, None),
        ("gemini/google-error-429.json", "RateLimitError", True, 48),
        ("openai-chat/azure-error-429.json", "RateLimitError", True, 1),
        ("openai-chat/groq-error-400-tool-use-failed.json", "ProviderError", False, None),
        ("openai-chat/mistral-error-401-detail.json", "AuthenticationError", False, None),
        (
            "openai-chat/openai-error-400-audio-part-unsupported.json",
            "MediaRejectedError",
            False,
            None,
        ),
        ("openai-chat/openrouter-error-429.json", "RateLimitError", True, None),
        ("openai-responses/openai-error-400-context.json", "ProviderOverflowError", False, None),
        ("openai-responses/openai-midstream-error.sse", "RateLimitError", False, None),
    ],
)
async def test_errors_are_typed(recordings, name, kind, retryable, retry_after):
    _, error = await play(recordings[name])
    assert (type(error).__name__, error.retryable) == (kind, retryable)
    assert error.retry_after == retry_after
    assert "no details" not in str(error)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("openai-chat/openai-refusal.sse", "refusal"),
        ("openai-chat/openai-length.sse", "length"),
        ("anthropic/anthropic-refusal.sse", "refusal"),
        ("gemini/google-safety-stop.json", "refusal"),
    ],
)
async def test_finish_reasons(recordings, name, reason):
    assert (await play(recordings[name]))[1].finish_reason == reason


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("anthropic/anthropic-thinking-tool.sse", "signature"),
        ("anthropic/anthropic-redacted-thinking.json", "data"),
        ("gemini/google-tool-signature.sse", "thoughtSignature"),
        ("gemini/google-thinking.sse", "thoughtSignature"),
        ("openai-responses/openai-encrypted-reasoning.json", "encrypted_content"),
        ("openai-chat/openrouter-reasoning-details.sse", "signature"),
        ("openai-chat/gemini-compat-tool-empty-id.json", "thought_signature"),
        ("openai-chat/deepseek-reasoning-parallel-tools.json", "reasoning_content"),
    ],
)
async def test_real_signatures_go_back_unchanged_and_only_to_their_maker(recordings, name, field):
    entry = recordings[name]
    signed = re.search(rf'"{field}": ?"([^"\\]{{30,}})', entry["body"].decode())[1]
    answer = Message.model_validate_json((await play(entry))[1].message.model_dump_json())
    results = [Message.tool(call, "Done.") for call in answer.tool_calls]
    for api in APIS:
        sent = []
        await play({**entry, "api": api}, messages=[ASK, answer, *results, ASK], sent=sent)
        assert (signed in json.dumps(sent, ensure_ascii=False)) == (api == entry["api"])


async def test_generated_media_and_usage_by_modality(recordings):
    _, speech = await play(recordings["gemini/google-audio-output.json"])
    (audio,) = speech.media.values()
    assert (audio.mime_type, audio.data[:4], audio.duration) == ("audio/wav", b"RIFF", 1)
    assert (speech.usage.output_audio_seconds, speech.usage.output_audio_tokens) == (1, 111)
    _, drawing = await play(recordings["gemini/google-text-and-image-output.json"])
    assert len(drawing.media[drawing.message.media[0].key].data) == 20326
    assert (drawing.usage.output_images, drawing.usage.output_image_tokens) == (1, 1290)
    usage = (await play(recordings["gemini/google-video-input-cached.json"]))[1].usage
    assert (usage.input_video_tokens, usage.input_audio_tokens) == (15780, 1917)
    assert (usage.cached_tokens, usage.reasoning_tokens) == (17379, 821)
