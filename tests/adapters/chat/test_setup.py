"""Names, keys, capabilities and prices."""

from dataclasses import replace
from decimal import Decimal

import httpx
import pytest

from multimodal_kit.adapters import PRESETS, Anthropic, OpenAIChat, Price, resolve_model
from multimodal_kit.errors import ConfigurationError, ProviderError
from multimodal_kit.messages import Capabilities, GenerateRequest, Message
from multimodal_kit.protocols import FileHost, Priced
from multimodal_kit.usage import Usage
from tests.adapters.chat.fakes import FAKES, KEY, Chat, Google, Messages, client, sse

ASK = GenerateRequest([Message.user("Hello")])


@pytest.fixture(autouse=True)
def made_up_keys(monkeypatch):
    for preset in PRESETS.values():
        for variable in preset.key_variables:
            monkeypatch.setenv(variable, f"key-of-{preset.name}")
        monkeypatch.delenv(preset.url_variable or "NONE", raising=False)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.test/")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("openai:gpt-5", "OpenAIChat('openai:gpt-5')"),
        ("azure-responses:gpt-5", "OpenAIResponses('azure:gpt-5')"),
        ("anthropic:claude-x", "Anthropic('anthropic:claude-x')"),
        ("google:gemini-x", "Gemini('gemini:gemini-x')"),
        ("ollama:qwen3:8b", "OpenAIChat('ollama:qwen3:8b')"),
    ],
)
def test_a_string_names_an_adapter(name, shown):
    adapter = resolve_model(name)
    assert repr(adapter) == shown
    assert isinstance(adapter, FileHost)
    assert isinstance(adapter, Priced)


@pytest.mark.parametrize(
    ("name", "remedy"), [("gpt-5", "provider:name"), ("opnai:x", "openai"), ("groq:x", "GROQ_API")]
)
def test_a_bad_name_or_missing_key_gives_the_remedy(monkeypatch, name, remedy):
    monkeypatch.delenv("GROQ_API_KEY")
    with pytest.raises(ConfigurationError, match=remedy):
        resolve_model(name)


@pytest.mark.parametrize(
    ("fake", "options", "url", "key"),
    [
        (Chat, {}, "https://api.openai.com/v1/", "Bearer key-of-openai"),
        (Chat, {"provider": "azure"}, "https://mine.test/openai/v1/", "key-of-azure"),
        (Chat, {"base_url": "https://api.groq.com/openai/v1"}, "https://", "Bearer key-of-groq"),
        (Chat, {"base_url": "https://api.openai.com.evil.test/v1"}, "https://", None),
        (Chat, {"base_url": "http://api.openai.com/v1"}, "http://", None),
        (Chat, {"base_url": "http://localhost:8000/v1"}, "http://", None),
        (Chat, {"provider": "groq", "base_url": "https://api.x.ai/v1"}, "https://", None),
        (Messages, {}, "https://api.anthropic.com/v1/messages", "key-of-anthropic"),
        (Messages, {"base_url": "https://proxy.test/a/"}, "https://proxy.test/a/v1/messages", None),
        (Google, {}, "https://generativelanguage.googleapis.com/v1beta/models/", "key-of-gemini"),
    ],
)
async def test_a_key_from_the_environment_goes_only_to_its_provider(fake, options, url, key):
    server = fake(api_key=None, **options)
    await server.adapter.generate(ASK)
    (request,) = server.requests
    assert str(request.url).startswith(url)
    assert [v for v in request.headers.values() if "key-of" in v] == ([key] if key else [])


def test_capabilities_come_from_the_model_the_provider_and_the_api():
    assert OpenAIChat("never-heard-of-it").capabilities == Capabilities()
    assert not resolve_model("deepseek:deepseek-chat").capabilities.vision
    assert resolve_model("groq:anything").capabilities.max_request_bytes == 4_000_000
    resold = resolve_model("openrouter:google/gemini-3.5-flash").capabilities
    assert {"video/mp4", "audio/wav"} < resold.input_types
    assert ("audio/flac" in resold.input_types, resold.max_upload_bytes) == (False, 0)
    mine = replace(Capabilities(), max_images=1)
    assert OpenAIChat("gpt-5", capabilities=mine).capabilities is mine
    bound = ["claude-sonnet-5-5", "claude-fable-5-1", "claude-opus-6"]
    free = ["claude-sonnet-5", "claude-opus-4-5-20251101", "claude-3-5-haiku", "claude-3-7-sonnet"]
    assert [m for m in bound + free if Anthropic(m).capabilities.binds_reasoning] == bound


@pytest.mark.parametrize("fake", FAKES)
async def test_known_models_have_a_cost_and_others_have_none(fake):
    assert (await fake().adapter.generate(ASK)).usage.cost > 0
    for unknown in (fake("mystery"), fake(base_url="https://proxy.test/v1")):
        assert (await unknown.adapter.generate(ASK)).usage.cost is None
    own = fake(base_url="https://proxy.test/v1", price=Price(input=2, output="0.1"))
    assert (await own.adapter.generate(ASK)).usage.cost == Decimal("0.00201")


def test_costs_count_the_cache_and_each_modality():
    usage = Usage(input_tokens=3000, output_tokens=100, cached_tokens=1000, cache_write_tokens=1000)
    listed = Anthropic("claude-sonnet-4-5")
    assert listed.cost(usage) == Price(3, 15, 0.3, 3.75).cost(usage) == Decimal("0.00855")
    assert listed.cost(Usage()) is Price(input=1).cost(Usage()) is None
    assert listed.cost(Usage.zero()) == 0
    spoken = Usage(input_tokens=10, output_tokens=0, input_audio_tokens=7, cached_tokens=9)
    assert resolve_model("gemini:gemini-2.5-flash").cost(spoken) > 0
    heard = Usage(input_audio_seconds=30, output_images=2)
    assert Price(image=0.04, audio_minute=0.01).cost(heard) == Decimal("0.085")
    assert (OpenAIChat("whisper-1").cost(heard), listed.cost(heard)) == (Decimal("0.003"), None)


async def test_a_failed_stream_reports_what_it_used():
    body = sse(
        {"type": "message_start", "message": {"usage": {"input_tokens": 1000, "output_tokens": 0}}},
        {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
    )
    http = client(lambda _: httpx.Response(200, content=body))
    with pytest.raises(ProviderError, match="529") as caught:
        await anext(
            Anthropic("claude-sonnet-4-5", api_key=KEY, http_client=http, max_retries=0).stream(ASK)
        )
    assert (caught.value.usage.input_tokens, caught.value.usage.cost) == (1000, Decimal("0.003"))
