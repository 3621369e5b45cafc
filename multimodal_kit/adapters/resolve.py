"""Turns a model's name, such as `"anthropic:claude-sonnet-5-5"`, into its adapter."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from multimodal_kit.adapters.catalog import look_up
from multimodal_kit.adapters.hosted import adapter_class, find_preset
from multimodal_kit.adapters.presets import split_prefix
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.protocols import ModelAdapter

if TYPE_CHECKING:
    from multimodal_kit.adapters.chat.adapter import ChatAdapter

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
    known, profile = look_up(provider, model)
    kind = _OPENAI_APIS[api] if api else preset.adapter
    if api is None and profile.needs_responses:
        kind = "OpenAIResponses"
    elif api is None and preset.cloud:
        from multimodal_kit.adapters.clouds import adapter_for

        kind = adapter_for(preset, model)
    adapter: ChatAdapter = adapter_class(kind)(model, provider=preset)
    if api is None and kind == "OpenAIChat" and preset.provider_tools and known.provider_tools:
        # No API was asked for, so a request that has a provider's tool may go to Responses.
        adapter.capabilities = replace(adapter.capabilities, provider_tools=known.provider_tools)
    return adapter
