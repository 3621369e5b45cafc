"""The tools that a provider runs itself, inside a model call.

They are listed with an agent's own tools, but have no function: each adapter declares them in its
API's words. What they did is kept in the answer, as `ProviderToolPart`s.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages.capabilities import Capabilities


@dataclass(frozen=True, kw_only=True)
class ProviderTool:
    """The base of `WebSearch` and `CodeExecution`."""

    name: ClassVar[str]
    """As in `Capabilities.provider_tools`, and in the tool's events and spans."""
    provider_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Fields merged into the tool's declaration, by provider: `{"anthropic": {"max_uses": 3}}`."""


@dataclass(frozen=True, kw_only=True)
class WebSearch(ProviderTool):
    """Lets the model search the web. The pages that it relies on are in `Reply.citations`."""

    name: ClassVar[str] = "web_search"


@dataclass(frozen=True, kw_only=True)
class CodeExecution(ProviderTool):
    """Lets the model run code in the provider's sandbox.

    The data files that are in view are copied there, and the files that it makes become assets.
    """

    name: ClassVar[str] = "code_execution"


def lacking(capabilities: Capabilities, tools: Iterable[ProviderTool]) -> list[ProviderTool]:
    """Those of the tools that a model's provider does not run for it."""
    return [tool for tool in tools if tool.name not in capabilities.provider_tools]


def check_offered(model: str, capabilities: Capabilities, tools: Sequence[ProviderTool]) -> None:
    """Raise `ConfigurationError` if the model lacks one of the tools."""
    if missing := lacking(capabilities, tools):
        names = " or ".join(f"{type(tool).__name__}()" for tool in missing)
        raise ConfigurationError(
            f"{model} has no {names}. Use a model of OpenAI's Responses API, Anthropic or Gemini, "
            "add one as a backup, or give the agent a tool of your own for the job."
        )
