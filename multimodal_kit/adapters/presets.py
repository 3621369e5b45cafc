"""Where each provider is, and how its API differs from the one that it copies.

What differs between models is in `catalog`. Applications may add to `PRESETS`, or change it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Preset:
    """A provider. The defaults suit an unknown OpenAI-compatible server."""

    name: str
    base_url: str | None = None
    key_variables: tuple[str, ...] = ()
    """The environment variables that may hold its key. They are read for its own address only."""
    url_variable: str | None = None
    """For a provider whose address is the user's: the environment variable that holds it."""
    version_path: str = ""
    """Added to an address that names no version."""
    needs_key: bool = True
    key_header: str = "authorization"
    adapter: str = "OpenAIChat"
    """The class that `"name:model"` stands for."""
    prices: str | None = None
    """Its id in genai-prices."""
    files: bool = False
    """Whether it has its API's Files endpoints."""
    capabilities: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Capabilities` that override the catalogue's. `input_types` can only narrow."""
    schema_with_tools: bool = False
    """Whether an output schema leaves the model free to call tools."""
    body: Mapping[str, Any] = field(default_factory=dict)
    """Fields for every request to its own API."""
    provider_tools: tuple[str, ...] = ()
    """Which of `"web_search"` and `"code_execution"` it runs, for the models that have them."""
    batches: bool = False
    """Whether it has its API's batch endpoints."""
    cloud: Literal["bedrock", "vertex", "azure"] | None = None
    """For a cloud: whose rules in `clouds` give each model's address, and a way to sign in."""
    messages_route: Literal["bedrock", "vertex"] | None = None
    """Where Anthropic's API has the model in its path, and not in its body."""

    # Dialects of Chat Completions.
    max_tokens_field: str = "max_tokens"
    stream_options: bool = True
    late_system: bool = False
    """Whether a system message may follow other messages."""
    strict_turns: bool = False
    """Whether the user speaks first and last, and never straight after a tool."""
    short_call_ids: bool = False
    """Whether call ids must be nine letters and digits."""
    video: bool = False
    """Whether it takes `video_url` parts."""
    document_urls: bool = False
    """Whether a PDF goes as a `document_url` part."""
    cache_marked_models: tuple[str, ...] = ()
    """Prefixes of the models whose prompts are cached only when asked."""
    hides_schema: bool = False
    """Whether it enforces an output schema without showing it, or its descriptions, to the model."""
    cuts_prompts: bool = False
    """Whether it answers a prompt that is too long from a part of it, and does not say so."""


_OPENAI_DIALECT: dict[str, Any] = {
    "body": {"store": False},
    "max_tokens_field": "max_completion_tokens",
    "late_system": True,
    "schema_with_tools": True,
}

_BOTH_TOOLS = ("web_search", "code_execution")
_VENDOR: dict[str, Any] = {"files": True, "batches": True, "provider_tools": _BOTH_TOOLS}

PRESETS: dict[str, Preset] = {
    preset.name: preset
    for preset in (
        Preset(
            "openai",
            "https://api.openai.com/v1",
            ("OPENAI_API_KEY",),
            prices="openai",
            **_VENDOR,
            **_OPENAI_DIALECT,
        ),
        Preset(
            "azure",
            key_variables=("AZURE_OPENAI_API_KEY",),
            url_variable="AZURE_OPENAI_ENDPOINT",
            version_path="/openai/v1",
            key_header="api-key",
            prices="azure",
            provider_tools=_BOTH_TOOLS,
            cloud="azure",
            **_OPENAI_DIALECT,
        ),
        Preset(
            "anthropic",
            "https://api.anthropic.com/v1",
            ("ANTHROPIC_API_KEY",),
            version_path="/v1",
            key_header="x-api-key",
            adapter="Anthropic",
            prices="anthropic",
            **_VENDOR,
        ),
        Preset(
            "gemini",
            "https://generativelanguage.googleapis.com/v1beta",
            ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            version_path="/v1beta",
            key_header="x-goog-api-key",
            adapter="Gemini",
            prices="google",
            body={"store": False},
            **_VENDOR,
        ),
        Preset(
            "bedrock", key_variables=("AWS_BEARER_TOKEN_BEDROCK",), prices="aws", cloud="bedrock"
        ),
        Preset("vertex", prices="google", provider_tools=_BOTH_TOOLS, cloud="vertex"),
        Preset(
            "ark",
            "https://ark.cn-beijing.volces.com/api/v3",
            ("ARK_API_KEY",),
            video=True,
        ),
        Preset(
            "cerebras",
            "https://api.cerebras.ai/v1",
            ("CEREBRAS_API_KEY",),
            prices="cerebras",
            capabilities={"input_types": frozenset({"image/jpeg", "image/png"})},
        ),
        Preset(
            "deepinfra",
            "https://api.deepinfra.com/v1/openai",
            ("DEEPINFRA_API_KEY", "DEEPINFRA_TOKEN"),
        ),
        Preset(
            "deepseek",
            "https://api.deepseek.com",
            ("DEEPSEEK_API_KEY",),
            prices="deepseek",
            capabilities={"structured_output": False},
        ),
        Preset(
            "groq",
            "https://api.groq.com/openai/v1",
            ("GROQ_API_KEY",),
            prices="groq",
            capabilities={
                "max_images": 5,
                "max_image_bytes": 3_500_000,
                "max_request_bytes": 4_000_000,
            },
            max_tokens_field="max_completion_tokens",
            stream_options=False,
        ),
        Preset(
            "mistral",
            "https://api.mistral.ai/v1",
            ("MISTRAL_API_KEY",),
            prices="mistral",
            capabilities={"max_images": 8},
            stream_options=False,
            strict_turns=True,
            short_call_ids=True,
            document_urls=True,
        ),
        Preset(
            "openrouter",
            "https://openrouter.ai/api/v1",
            ("OPENROUTER_API_KEY",),
            prices="openrouter",
            video=True,
            cache_marked_models=("anthropic/",),
        ),
        Preset("xai", "https://api.x.ai/v1", ("XAI_API_KEY",), prices="x-ai"),
        Preset(
            "llamacpp",
            "http://localhost:8080/v1",
            ("LLAMA_API_KEY",),
            "LLAMACPP_BASE_URL",
            version_path="/v1",
            needs_key=False,
            hides_schema=True,
            capabilities={"input_types": frozenset({"image/jpeg", "image/png"})},
        ),
        Preset(
            "ollama",
            "http://localhost:11434/v1",
            ("OLLAMA_API_KEY",),
            "OLLAMA_BASE_URL",
            version_path="/v1",
            needs_key=False,
            hides_schema=True,
            cuts_prompts=True,
            capabilities={"input_types": frozenset({"image/jpeg", "image/png", "image/webp"})},
        ),
        Preset(
            "vllm",
            "http://localhost:8000/v1",
            ("VLLM_API_KEY",),
            "VLLM_BASE_URL",
            version_path="/v1",
            needs_key=False,
            hides_schema=True,
            video=True,
        ),
    )
}


def split_prefix(prefix: str) -> tuple[str, str | None]:
    """The provider in a prefix such as `"azure-responses"`, and the API if the prefix names one."""
    provider, _, suffix = prefix.rpartition("-")
    if suffix in ("chat", "responses") and prefix not in PRESETS:
        return split_prefix(provider)[0], f"openai-{suffix}"
    return "gemini" if prefix == "google" else prefix, None
