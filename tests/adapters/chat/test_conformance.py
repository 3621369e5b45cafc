import os

import pytest

from multimodal_kit.adapters import PRESETS, resolve_model
from multimodal_kit.messages import ModelSettings
from multimodal_kit.testing import CONFORMANCE, check_adapter
from tests.adapters.chat.fakes import FAKES, Chat, Google, Messages, Responses


@pytest.mark.parametrize("check", CONFORMANCE)
@pytest.mark.parametrize("fake", FAKES)
async def test_every_api_conforms(fake, check):
    server = fake()
    await check_adapter(server.adapter, check)
    assert server.bodies


@pytest.mark.parametrize("effort", ["none", "high"])
@pytest.mark.parametrize(
    ("fake", "model"),
    [
        (Chat, "gpt-audio"),
        (Responses, "gpt-4o"),
        (Responses, "gpt-6-astra"),
        (Messages, "claude-haiku-4-5"),
        (Messages, "claude-sonnet-4-0"),
        (Messages, "claude-opus-4-7"),
        (Google, "gemini-2.5-pro"),
        (Google, "gemini-3-pro-preview"),
    ],
)
async def test_other_generations_conform_with_settings(fake, model, effort):
    settings = ModelSettings(reasoning_effort=effort, temperature=0.5)
    await check_adapter(fake(model).adapter, settings=settings)


@pytest.mark.parametrize("name", [n for n, p in PRESETS.items() if p.adapter == "OpenAIChat"])
async def test_every_preset_conforms(name):
    await check_adapter(
        Chat("new-model", provider=name, base_url="https://a.test/v1/projects/p").adapter
    )


@pytest.mark.live
@pytest.mark.parametrize("check", CONFORMANCE)
@pytest.mark.parametrize("name", os.environ.get("LIVE_MODELS", "").split())
async def test_hosted_models_conform(name, check):
    """LIVE_MODELS="openai:gpt-5-mini anthropic:claude-haiku-4-5" pytest -m live"""
    async with resolve_model(name) as adapter:
        await check_adapter(adapter, check)
