"""From a model's name to its adapter."""

from collections.abc import Callable
from importlib import import_module

from multimodal_kit import adapters
from multimodal_kit.adapters.endpoint import find_preset
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.protocols import ModelAdapter

_Maker = Callable[..., ModelAdapter]


def resolve_model(name: str) -> ModelAdapter:
    """The adapter for `"provider:model"`, `"provider-responses:model"` or `"local[:model]"`."""
    provider, _, model = name.strip().partition(":")
    if provider == "local":
        local: _Maker = import_module("multimodal_kit.adapters.local").LocalModel
        return local(model) if model else local()
    if not model:
        raise ConfigurationError(
            f'Name a model as "provider:name", such as "openai:gpt-5-mini", or "local"; '
            f"not {name!r}."
        )
    company = provider.removesuffix("-responses")
    preset = find_preset("gemini" if company == "google" else company)
    make: _Maker = getattr(adapters, preset.adapter if company == provider else "OpenAIResponses")
    return make(model, provider=preset)
