"""Bedrock, Vertex AI and Azure, with fixed credentials. Nothing here looks for any."""

import base64
import json
import re
import struct
import threading
import zlib
from itertools import count
from types import SimpleNamespace

import httpx
import pytest

from multimodal_kit import Agent, AuthenticationError, ConfigurationError, Usage, adapters, errors
from multimodal_kit.adapters import OpenAIChat, OpenAIResponses
from multimodal_kit.messages import GenerateRequest, Message
from multimodal_kit.messages.provider_tools import CodeExecution
from tests.adapters.chat.fakes import FAKES, Messages, client

ASK = GenerateRequest([Message.user("Hello")])
VERTEX = "aiplatform.googleapis.com/{}/projects/example-project/locations/{}"


@pytest.fixture(autouse=True)
def fixed_credentials(monkeypatch, tmp_path):
    settings = {
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "AKIDEXAMPLE",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "GOOGLE_CLOUD_PROJECT": "example-project",
        "GOOGLE_CLOUD_LOCATION": "global",
        "AZURE_OPENAI_ENDPOINT": "https://example-resource.services.ai.azure.com",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_BEARER_TOKEN_BEDROCK", "AWS_PROFILE", "AZURE_OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def refresh(request):
        google.token, google.valid = "google-token", True

    google = SimpleNamespace(valid=False, refresh=refresh)
    entra = SimpleNamespace(token="entra-token", expires_on=2**40, refresh_on=None)
    azure = SimpleNamespace(get_token=lambda *scopes, **_: entra)
    monkeypatch.setattr("google.auth.default", lambda scopes: (google, None))
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", lambda: azure)


def named(name, answer, kind=None, **options):
    """The adapter for a name, and the list of the requests that it sends."""
    requests, (provider, _, model) = [], name.partition(":")

    def handle(request):
        requests.append(request)
        return answer(request)

    kind = kind or type(adapters.resolve_model(name))
    return kind(model, provider=provider, http_client=client(handle), **options), requests


def refusing(request):
    return httpx.Response(403, json={"message": f"Bad {request.headers.get('authorization')}"})


async def test_every_recorded_exchange_goes_to_its_address_and_gives_its_answer(
    shared, monkeypatch
):
    folder = shared / "recorded-more"
    cases = [c for c in json.loads((folder / "index.json").read_bytes()) if c["group"] == "clouds"]
    for case in cases:
        provider = case["id"].split("/")[1].partition("-")[0]
        for turn in case["expect"]["turns"]:
            exchange, options = case["exchanges"][turn["exchanges"][0]], {}
            url, body = (
                f"https://{exchange['host']}{exchange['path']}",
                (folder / exchange["response_file"]).read_bytes(),
            )
            monkeypatch.setenv(
                "AWS_REGION", "eu-central-1" if "eu-central-1" in url else "us-east-1"
            )
            name = f"{provider}:{case['model']}"
            if provider == "azure":
                options["base_url"] = re.sub("/chat/completions|/responses", "", url)
                options["kind"] = OpenAIChat if "deployments" in url else OpenAIResponses
            adapter, requests = named(
                name, lambda _, it=body: httpx.Response(200, content=it), **options
            )
            adapter.service.timeout = 10**6  # so that a whole answer is asked for whole
            if case["streamed"]:
                response = [event async for event in adapter.stream(ASK)][-1].response
            else:
                response = await adapter.generate(ASK)
            assert (str(requests[0].url), response.message.text) == (url, turn["text"]), case["id"]
            calls = [
                {"name": c.name, "arguments": c.arguments} for c in response.message.tool_calls
            ]
            assert calls == turn["tool_calls"], case["id"]
            assert [c.url for c in response.message.citations] == [
                c["url"] for c in turn["citations"]
            ]
            assert requests[0].headers["authorization"].startswith("Bearer "), case["id"]
    assert len(cases) == 8


@pytest.mark.parametrize(
    ("name", "place", "url", "token"),
    [
        (
            "bedrock:anthropic.claude-opus-5",
            "",
            "bedrock-mantle.us-east-1.api.aws/anthropic/v1/messages",
            "bedrock-api-key-",
        ),
        (
            "bedrock:qwen.qwen3-32b",
            "",
            "bedrock-mantle.us-east-1.api.aws/v1/chat/completions",
            "bedrock-api-key-",
        ),
        (
            "vertex:claude-haiku-4-5@20251001",
            "us-east5",
            "us-east5-"
            + VERTEX.format("v1", "us-east5")
            + "/publishers/anthropic/models/claude-haiku-4-5@20251001:streamRawPredict",
            "google-token",
        ),
        (
            "vertex:meta/llama-4",
            "global",
            VERTEX.format("v1beta1", "global") + "/endpoints/openapi/chat/completions",
            "google-token",
        ),
        (
            "azure:claude-haiku-4-5",
            "",
            "example-resource.services.ai.azure.com/anthropic/v1/messages",
            "entra-token",
        ),
        (
            "azure:gpt-6-sol",
            "",
            "example-resource.services.ai.azure.com/openai/v1/responses",
            "entra-token",
        ),
    ],
)
async def test_a_name_finds_its_address_and_the_machines_credentials(
    monkeypatch, name, place, url, token
):
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", place)
    adapter, requests = named(name, refusing)
    with pytest.raises(AuthenticationError) as caught:
        await adapter.generate(ASK)
    (request,) = requests
    assert str(request.url) == f"https://{url}"
    assert request.headers["authorization"].startswith(f"Bearer {token}")
    assert token not in str(caught.value)
    assert not {"x-api-key", "api-key"} & request.headers.keys()
    body = json.loads(request.content)
    assert ("anthropic_version" in body) == ("model" not in body) == ("Predict" in url)


@pytest.mark.parametrize(
    "name", ["bedrock:openai.gpt-5.6", "vertex:gemini-3.5-flash", "azure:gpt-5"]
)
async def test_the_machines_credentials_go_to_no_other_host(name):
    try:
        adapter, requests = named(name, refusing, base_url="https://azure.com.a.test/v1/projects/p")
    except ConfigurationError as error:
        assert name.startswith("azure"), error  # noqa: PT017 (it wants a key for that address)
        return
    with pytest.raises(AuthenticationError):
        await adapter.generate(ASK)
    assert "authorization" not in requests[0].headers


async def test_a_clouds_model_has_its_capabilities_and_price_or_a_clear_error(monkeypatch):
    direct = adapters.Anthropic("claude-opus-4-8", api_key="").capabilities
    for name in ("bedrock:us.anthropic.claude-opus-4-8", "vertex:claude-opus-4-8"):
        adapter = adapters.resolve_model(name)
        assert adapter.capabilities.image_tokens == direct.image_tokens
        assert adapter.cost(Usage(input_tokens=10, output_tokens=10)) > 0
        with pytest.raises(ConfigurationError, match="has no CodeExecution"):
            await Agent(adapter, tools=[CodeExecution()]).run("Hi")
    monkeypatch.setenv("AWS_REGION", "a.test/")
    with pytest.raises(ConfigurationError, match="AWS_REGION"):
        adapters.resolve_model("bedrock:anthropic.claude-opus-5")


def frame(payload, **headers):
    named = b"".join(
        bytes([len(name) + 1])
        + f":{name}".replace("_", "-").encode()
        + struct.pack(">BH", 7, len(value))
        + value.encode()
        for name, value in headers.items()
    )
    data = json.dumps(payload).encode()
    start = struct.pack(">II", 16 + len(named) + len(data), len(named))
    start += struct.pack(">I", zlib.crc32(start)) + named + data
    return start + struct.pack(">I", zlib.crc32(start))


async def test_bedrocks_binary_stream_is_read_byte_by_byte_with_its_errors():
    frames = [
        frame(
            {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}, message_type="event"
        )
        for event in Messages().events("Héllo.", [], cut=False)
    ]
    throttled = frame(
        {"message": "Slow down."}, message_type="exception", exception_type="throttlingException"
    )

    async def play(data):
        async def chunks():
            for at in range(len(data)):
                yield data[at : at + 1]

        answer = lambda _: httpx.Response(200, content=chunks())  # noqa: E731
        adapter, requests = named("bedrock:us.anthropic.claude-sonnet-5-5", answer, max_retries=0)
        return [event async for event in adapter.stream(ASK)][-1].response, requests[0]

    response, request = await play(b"".join(frames))
    assert (response.message.text, response.usage.output_tokens) == ("Héllo.", 100)
    assert request.url.path.endswith("/invoke-with-response-stream")
    assert "binding" in json.loads(request.content)["anthropic_beta"][0]
    with pytest.raises(errors.RateLimitError, match="Slow down"):
        await play(frames[0] + throttled)
    with pytest.raises(errors.ProviderConnectionError):
        await play(b"".join(frames[:5])[:-3])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("fake", FAKES)
async def test_a_key_function_is_asked_on_each_attempt(fake, is_async):
    numbers, threads, seen = count(1), set(), []

    def key():
        threads.add(threading.current_thread())
        return f"token-number-{next(numbers)}"

    async def later():
        return key()

    def handle(request):
        seen.extend(v.split()[-1] for v in request.headers.values() if "token-number" in v)
        busy = httpx.Response(503, headers={"retry-after-ms": "1"})
        return busy if len(seen) == 1 else server.handle(request)

    server = fake(api_key=later if is_async else key, http_client=client(handle), max_retries=1)
    await server.adapter.generate(ASK)
    assert seen == ["token-number-1", "token-number-2"]
    assert (threading.current_thread() in threads) == is_async


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (lambda: 1 / 0, AuthenticationError),
        (lambda: None, ConfigurationError),
        (lambda: "a\nb: c", ConfigurationError),
    ],
)
async def test_a_key_function_that_fails_sends_nothing(key, error):
    server = Messages(api_key=key)
    with pytest.raises(error):
        await server.adapter.generate(ASK)
    assert not server.requests
