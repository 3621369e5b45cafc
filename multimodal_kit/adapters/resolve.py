"""From a model's name to its adapter."""

from collections.abc import Callable

from multimodal_kit import adapters
from multimodal_kit.adapters.hosted import find_preset
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.protocols import ModelAdapter


def resolve_model(name: str) -> ModelAdapter:
    """The adapter for `"provider:model"`, `"provider-responses:model"` or `"local[:model]"`."""
    provider, _, model = name.strip().partition(":")
    if provider == "local":
        return adapters.LocalModel(model) if model else adapters.LocalModel()
    if not model:
        raise ConfigurationError(
            f'Name a model as "provider:name", such as "openai:gpt-5-mini", or "local"; '
            f"not {name!r}."
        )
    company = provider.removesuffix("-responses")
    preset = find_preset("gemini" if company == "google" else company)
    make: Callable[..., ModelAdapter] = getattr(
        adapters, preset.adapter if company == provider else "OpenAIResponses"
    )
    return make(model, provider=preset)
