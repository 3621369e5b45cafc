"""The catalogue, held against sources that others keep: genai-prices and the vendors' SDKs.

When one of these fails after an upgrade or on a new date, the table or the docs are out of date.
"""

import inspect
import re
from datetime import date, datetime
from pathlib import Path
from typing import get_args

import pytest
from genai_prices.data_snapshot import get_snapshot

from multimodal_kit.adapters import PRESETS, resolve_model
from multimodal_kit.messages import Message
from tests.adapters.chat.fakes import Chat, Google, Messages, Responses
from tests.adapters.chat.test_dialects import sent

ROOT = Path(__file__).parents[3]
NOT_CHAT = (
    r"embed|ocr|tts|transcribe|realtime|live|image|guard|orpheus|decision|computer-use|instruct$"
)


@pytest.fixture(autouse=True)
def made_up_keys(monkeypatch):
    for preset in PRESETS.values():
        for variable in preset.key_variables:
            monkeypatch.setenv(variable, "made-up")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.test/")


def listed(provider):
    return next(p.models for p in get_snapshot().providers if p.id == PRESETS[provider].prices)


def names_in(annotation):
    inner = (names_in(argument) for argument in get_args(annotation))
    return {annotation} if isinstance(annotation, str) else set().union(*inner)


@pytest.fixture(scope="module")
def sdk_models():
    from anthropic.types import Model
    from openai.types import ResponsesModel

    return {"openai": names_in(ResponsesModel), "anthropic": names_in(Model)}


@pytest.fixture(scope="module")
def retired(sdk_models):
    """The models that are gone or, in genai-prices, marked as going."""
    from anthropic.resources.messages.messages import DEPRECATED_MODELS
    from openai.types import image_model
    from openai.types.audio import speech_model
    from openai.types.shared import chat_model

    notices = "".join(map(inspect.getsource, (chat_model, image_model, speech_model)))
    ends = {
        name: date.fromisoformat(day)
        for names, day in re.findall(
            r'\n- ("[^:]+):\s+Announced\s+shutdown\s+date:\s+([\d-]+)', notices
        )
        for name in re.findall(r'"(.+?)"', names)
    }
    assert "gpt-4-32k" in ends  # or else the notices have changed their form
    for name, day in DEPRECATED_MODELS.items():
        ends[name] = datetime.strptime(re.sub(r"(?<=\d)[a-z]{2}", "", day), "%B %d, %Y").date()
    gone = {name for name, day in ends.items() if day <= date.today()}
    gone |= {name.removesuffix("-latest") for name in gone if name.startswith("codex")}
    gone |= {model.id for model in listed("anthropic")} - sdk_models["anthropic"]
    priced = [name for name, preset in PRESETS.items() if preset.prices and name != "openrouter"]
    return gone | {model.id for name in priced for model in listed(name) if model.deprecated}


@pytest.mark.parametrize(
    "provider", ["openai", "anthropic", "gemini", "deepseek", "mistral", "xai", "groq", "cerebras"]
)
def test_contexts_agree_with_genai_prices(provider, retired):
    models = {
        model.id: model.context_window
        for model in listed(provider)
        if model.context_window and model.id not in retired and not re.search(NOT_CHAT, model.id)
    }
    if provider == "gemini":  # the list also has other vendors' models on Vertex AI, and Gemini 1
        models = {n: c for n, c in models.items() if re.match(r"gemini-(?!1|pro|flash)|gemma", n)}
    ours = {
        name: resolve_model(f"{provider}:{name}").capabilities.context_tokens for name in models
    }
    wrong = {n: (ours[n], c) for n, c in models.items() if not 0.9 * c <= ours[n] <= c}
    # xAI answers these names with grok-4.3, which has a smaller context.
    assert models
    assert {n: v for n, v in wrong.items() if not re.match(r"grok-4.*fast", n)} == {}


def test_every_current_model_in_the_sdks_is_known(sdk_models, retired):
    from openai.types import ChatModel

    for provider, names in sdk_models.items():
        for name in sorted(names - retired - {"gpt-5.1-mini"}):  # the SDK says that it never was
            if re.search(NOT_CHAT, name):
                continue
            adapter = resolve_model(f"{provider}:{name}")
            able = adapter.capabilities
            assert "application/pdf" in able.input_types or able.hearing, name
            assert able.max_output_tokens > 8192, name
            if provider == "openai" and name not in names_in(ChatModel):
                assert adapter.api == "openai-responses", name


def test_the_docs_name_no_retired_model(retired):
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    files += [p for p in ROOT.glob("multimodal_kit/**/*.py") if p.name != "catalog.py"]
    named = [
        f"{file.name}: {name}"
        for file in files
        for line in file.read_text(encoding="utf-8").splitlines()
        if not re.search(r"20\d\d-\d\d-\d\d", line)  # a line that gives the day of a shutdown
        for name in re.findall(r"[a-z][\w.-]*\w", line)
        if name in retired and "-" in name
    ]
    assert named == []


@pytest.mark.parametrize(
    ("name", "api"),
    [
        ("openai:gpt-6-sol", "responses"),
        ("openai:gpt-5.4-mini", "responses"),
        ("openai:gpt-5.2-pro", "responses"),
        ("openai:next-years", "responses"),
        ("azure:gpt-6-sol", "responses"),
        ("openai-responses:gpt-4.1", "responses"),
        ("openai:gpt-audio-1.5", "chat"),
        ("openai:gpt-5.2", "chat"),
        ("openai:ft:gpt-4.1:me", "chat"),
        ("azure:my-deployment", "chat"),
        ("openai-chat:gpt-6-sol", "chat"),
        ("openrouter:openai/gpt-6-sol", "chat"),
    ],
)
def test_a_name_chooses_the_api_that_its_model_needs(name, api):
    assert resolve_model(name).api == f"openai-{api}"


@pytest.mark.parametrize(
    ("name", "wanted", "effort", "temperature"),
    [
        ("openai:gpt-6-sol", "none", "none", 1.8),
        ("openai:gpt-6-sol", None, None, None),
        ("openai:gpt-6.2-astra", "none", "low", None),
        ("openai:gpt-5.5-pro", "low", "medium", None),
        ("openai:gpt-5.4-mini", None, None, 1.8),
        ("openai:gpt-5.4-mini", "minimal", "low", None),
        ("openai:gpt-audio-1.5", "high", None, 1.8),
        ("groq:openai/gpt-oss-120b", "none", "low", 1.8),
        ("xai:grok-4.7", "none", "low", 1.8),
        ("xai:grok-4.20-reasoning", "high", None, 1.8),
        ("mistral:mistral-small-latest", "low", "high", 1.5),
        ("mistral:mistral-large-latest", "none", "low", 1.5),
        ("mistral:ministral-8b-2512", "high", None, 1.5),
    ],
)
async def test_settings_are_brought_into_range_and_the_caller_is_told(
    name, wanted, effort, temperature
):
    provider, model = name.split(":")
    server = Chat(model, provider=provider)
    body = await sent(server, reasoning_effort=wanted, temperature=1.8)
    assert (body.get("reasoning_effort"), body.get("temperature")) == (effort, temperature)
    assert len(server.response.degradations) == (effort != wanted) + (temperature != 1.8)


@pytest.mark.parametrize(
    ("model", "level"),
    [("gemini-3.5-flash", "MINIMAL"), ("gemini-3.7-flash", "LOW"), ("gemini-5-argon", "LOW")],
)
async def test_gemini_thinks_as_little_as_it_can(model, level):
    config = (await sent(Google(model), reasoning_effort="none"))["generationConfig"]
    assert config["thinkingConfig"]["thinkingLevel"] == level


async def test_stop_is_sent_only_to_models_that_take_it():
    servers = Chat("gpt-4.1"), Chat("gpt-6-luna"), Chat("grok-4.7", provider="xai")
    assert ["stop" in await sent(server, stop=["."]) for server in servers] == [True, False, False]


async def test_instructions_lead_the_input_where_they_would_not_be_cached():
    messages = [Message.system("Rules."), Message.user("Hello")]
    old, new = [await sent(Responses(name), messages) for name in ("gpt-6-sol", "gpt-6.2-sol")]
    assert (old["instructions"], "instructions" in new) == ("Rules.", False)
    assert new["input"][0] == {"role": "system", "content": "Rules."}


@pytest.mark.parametrize(
    ("fake", "prefix", "is_sent", "is_reported"),
    [
        (Google, "google", True, False),
        (Responses, "openai-responses", True, False),
        (Responses, "openai", True, False),
        (Responses, "openai-chat", False, True),
        (Messages, "antropic", False, True),
        (Messages, "openai", False, False),
    ],
)
async def test_provider_options_go_by_any_prefix_of_their_provider(
    fake, prefix, is_sent, is_reported
):
    server = fake()
    server.check = lambda body: None
    body = await sent(server, provider_options={prefix: {"seed": 1}})
    assert ("seed" in body, bool(server.response.degradations)) == (is_sent, is_reported)


def test_media_types_and_coordinates():
    def able(name):
        return resolve_model(name).capabilities

    assert able("deepseek:deepseek-flash").vision
    assert not able("deepseek:deepseek-v4-pro").vision
    assert able("mistral:mistral-large-latest").vision
    assert "image/gif" not in able("xai:grok-4.7").input_types
    assert "video/mp4" in able("ark:doubao-seed-2-1-pro-260915").input_types
    assert able("openai:gpt-5.4-mini").max_input_tokens == 272_000
    assert able("openrouter:google/gemini-3.8-flash").coordinates == "thousandths"
    assert able("anthropic:claude-sonnet-5-5").coordinates == "pixels"


@pytest.mark.parametrize(
    ("name", "size", "tokens", "fitted"),
    [
        ("openai:gpt-5.5", (1024, 1024), 1229, None),
        ("openai:gpt-5.5", (2048, 2048), 3000, (1600, 1600)),
        ("openai:gpt-4o", (1024, 1024), 765, (768, 768)),
        ("openai:gpt-5.1", (512, 512), 210, None),
        ("anthropic:claude-haiku-4-5", (1092, 1092), 1521, None),
        ("anthropic:claude-haiku-4-5", (1920, 1080), 1560, (1456, 819)),
        ("anthropic:claude-haiku-4-5", (1075, 1520), 1551, (924, 1307)),
        ("anthropic:claude-sonnet-5-5", (2000, 1500), 3888, None),
        ("anthropic:claude-sonnet-5-5", (3840, 2160), 4784, (2576, 1449)),
        ("gemini:gemini-2.5-pro", (384, 300), 258, None),
        ("gemini:gemini-2.5-pro", (960, 540), 1548, None),
        ("gemini:gemini-3.8-flash", (960, 540), 1120, None),
    ],
)
def test_image_tokens_follow_the_vendors_examples(name, size, tokens, fitted):
    formula = resolve_model(name).capabilities.image_tokens
    assert (formula.count(size), formula.fit(size)) == (tokens, fitted or size)
