"""Turns a model's name, such as `"anthropic:claude-sonnet-5-5"`, into its adapter."""

from collections.abc import Callable

from multimodal_kit.adapters.catalog import look_up
from multimodal_kit.adapters.hosted import adapter_class, find_preset
from multimodal_kit.adapters.presets import split_prefix
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.protocols import ModelAdapter

_OPENAI_APIS = {"openai-chat": "OpenAIChat", "openai-responses": "OpenAIResponses"}


def resolve_model(name: str) -> ModelAdapter:
    """The adapter for `"provider:model"` or `"local[:model]"`.

    `"provider-chat:model"` and `"provider-responses:model"` choose between OpenAI's two APIs.
    """
    prefix, _, model = name.strip().partition(":")
    if prefix == "local":
        make: Callable[..., ModelAdapter] = adapter_class("LocalModel")
        return make(model) if model else make()
    if not model:
        raise ConfigurationError(
            f'Name a model as "provider:name", such as "openai:gpt-6-sol", or "local"; '
            f"not {name!r}."
        )
    provider, api = split_prefix(prefix)
    preset = find_preset(provider)
    if api is None and look_up(provider, model)[1].needs_responses:
        api = "openai-responses"
    hosted: Callable[..., ModelAdapter] = adapter_class(
        _OPENAI_APIS[api] if api else preset.adapter
    )
    return hosted(model, provider=preset)
