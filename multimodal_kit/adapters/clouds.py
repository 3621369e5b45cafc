"""Bedrock, Vertex AI and Azure: where each serves a model, and how one signs in.

The clouds serve the vendors' own APIs under other addresses, so they need no codec of their own.
Their credentials expire, and so each is a function that is asked on every attempt. Finding and
signing them is left to the clouds' own libraries.

Such a credential opens far more than a model, so it goes only to the cloud's own hosts.
"""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from pydantic_core import from_json, to_json

from multimodal_kit._imports import needs_extra
from multimodal_kit.adapters.catalog import OPENAI_MODELS, is_model
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.net import SseParser, from_base64

_BEDROCK_HOST = r"bedrock-(?:runtime|mantle)(?:-fips)?\.([a-z0-9-]+)\.(?:amazonaws\.com|api\.aws)"
_VERTEX_HOST = r"([a-z0-9-]+-)?aiplatform(\.[a-z]+\.rep)?\.googleapis\.com"
_AZURE_HOST = r"[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com"
# An inference profile, a dated version or an ARN. Mantle knows a model only by its plain name.
_INVOKED_MODEL = r"arn:|[a-z-]+\.anthropic\.|.*-v\d"
_CLAUDE_LIMITS = {"max_image_bytes": 5_000_000, "max_request_bytes": 20_000_000}


class Site(NamedTuple):
    """Where a cloud serves one model."""

    preset: Preset
    url: str
    official: bool
    """Whether the address is the cloud's own, and not a proxy."""
    sign_in: Callable[[], str] | None
    """Gives a bearer token from the machine's own credentials. It blocks."""


def site_of(preset: Preset, adapter: str, model: str, url: str | None) -> Site:
    """`adapter` names the API, as `Preset.adapter` does, and `url` is the user's own address."""
    preset = replace(preset, adapter=adapter)
    if adapter == "Anthropic":
        preset = replace(preset, body={}, capabilities=_CLAUDE_LIMITS)
    return {"bedrock": _bedrock, "vertex": _vertex, "azure": _azure}[preset.cloud or ""](
        preset, model, url
    )


def adapter_for(preset: Preset, model: str) -> str:
    """The name of the class for a model of this cloud."""
    if is_model("claude", model) or model.startswith("arn:"):
        return "Anthropic"
    if preset.cloud == "vertex" and is_model("gemini", model):
        return "Gemini"
    return preset.adapter


def _bedrock(preset: Preset, model: str, url: str | None) -> Site:
    is_claude = preset.adapter == "Anthropic"
    if url is None:
        region = _setting("Bedrock needs a region", "AWS_REGION", "AWS_DEFAULT_REGION")
        url = f"https://bedrock-mantle.{region}.api.aws"
        if is_claude and re.match(_INVOKED_MODEL, model):
            url = f"https://bedrock-runtime.{region}.amazonaws.com"
    if is_claude and re.match(_INVOKED_MODEL, model) and "/anthropic" not in urlsplit(url).path:
        preset = replace(preset, messages_route="bedrock")
    elif is_claude:
        url = url.rstrip("/").removesuffix("/anthropic")
        preset = replace(preset, version_path="/anthropic/v1")
    else:
        at_root = not is_model(OPENAI_MODELS, model) and "bedrock-runtime" not in url
        preset = replace(preset, version_path="/v1" if at_root else "/openai/v1")
    home = _at(_BEDROCK_HOST, url)
    return Site(preset, url, bool(home), _aws_sign_in(home[1]) if home else None)


def _vertex(preset: Preset, model: str, url: str | None) -> Site:
    if url is None or "/projects/" not in url:
        project = _setting(
            "Vertex AI needs a project", "GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"
        )
        place = _setting("", "GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION", default="global")
        hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
        root = url or f"https://{hosts.get(place, f'{place}-aiplatform')}.googleapis.com"
        version = "v1" if preset.adapter == "Anthropic" else "v1beta1"
        url = f"{root.rstrip('/')}/{version}/projects/{quote(project)}/locations/{place}"
    if not re.search("/publishers/|/endpoints/", url):
        places = {"Anthropic": "publishers/anthropic", "Gemini": "publishers/google"}
        url = f"{url.rstrip('/')}/{places.get(preset.adapter, 'endpoints/openapi')}"
    if preset.adapter == "Anthropic":
        preset = replace(preset, messages_route="vertex", provider_tools=("web_search",))
    home = _at(_VERTEX_HOST, url)
    return Site(preset, url, bool(home), _google_sign_in() if home else None)


def _azure(preset: Preset, model: str, url: str | None) -> Site:
    if url is None:
        raise ConfigurationError(
            f"{preset.name} needs an address. Pass base_url, or set {preset.url_variable}."
        )
    if preset.adapter == "Anthropic":
        url = re.sub(r"/(anthropic|openai(/v1)?)/?$", "", url)
        url = url.replace(".openai.azure.com", ".services.ai.azure.com")
        preset = replace(preset, version_path="/anthropic/v1", key_header="x-api-key")
    return Site(preset, url, True, _entra_sign_in() if _at(_AZURE_HOST, url) else None)


def _setting(need: str, *variables: str, default: str | None = None) -> str:
    """The first of the variables that is set. It becomes part of an address."""
    value = next(filter(None, map(os.environ.get, variables)), default)
    if value is None:
        raise ConfigurationError(f"{need}. Set {variables[0]}, or pass a base_url that names it.")
    if not re.fullmatch(r"[\w-]+(\.[\w.-]+:[\w-]+)?", value):
        raise ConfigurationError(f"{variables[0]} must be a plain name, not {value!r}.")
    return value


def _at(host: str, url: str) -> re.Match[str] | None:
    parts = urlsplit(url.strip())
    return re.fullmatch(host, parts.hostname or "") if parts.scheme == "https" else None


# Each of these looks for credentials when it is first asked, and they then renew themselves.


def _aws_sign_in(region: str) -> Callable[[], str]:
    @cache
    def session() -> Any:
        from botocore.session import Session

        return Session()

    def token() -> str:
        with needs_extra("bedrock", "Signing in to Bedrock without AWS_BEARER_TOKEN_BEDROCK"):
            from aws_bedrock_token_generator import BedrockTokenGenerator
        if (credentials := session().get_credentials()) is None:
            raise LookupError(
                "AWS has no credentials here. Set AWS_BEARER_TOKEN_BEDROCK or a profile"
            )
        return str(BedrockTokenGenerator().get_token(credentials.get_frozen_credentials(), region))

    return token


def _google_sign_in() -> Callable[[], str]:
    @cache
    def credentials() -> Any:
        import google.auth

        return google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])[0]

    def token() -> str:
        with needs_extra("vertex", "Signing in to Vertex AI without an api_key"):
            import requests  # noqa: F401 (without it, the next line fails with a vaguer error)
            from google.auth.transport.requests import Request
        if not credentials().valid:
            credentials().refresh(Request())
        return str(credentials().token)

    return token


def _entra_sign_in() -> Callable[[], str]:
    @cache
    def provider() -> Callable[[], str]:
        with needs_extra("azure", "Signing in to Azure without AZURE_OPENAI_API_KEY"):
            from azure.identity import DefaultAzureCredential, get_bearer_token_provider
        return get_bearer_token_provider(DefaultAzureCredential(), "https://ai.azure.com/.default")

    return lambda: provider()()


class AwsEventParser(SseParser):
    """Gives the events that Bedrock's invoke streams in AWS's binary frames, as if they were SSE."""

    def __init__(self, max_event_bytes: int) -> None:
        super().__init__(max_event_bytes)
        with needs_extra("bedrock", "Streaming this model from Bedrock"):
            from botocore.eventstream import EventStreamBuffer
        self._frames = EventStreamBuffer()
        self._is_framed: bool | None = None

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        from botocore.eventstream import ParserError

        if self._is_framed is None:  # a frame begins with its length; a proxy may answer in text
            self._is_framed = chunk[:1] == b"\0"
        if not self._is_framed:
            return super().feed(chunk)
        self._frames.add_data(chunk)
        try:
            return [_event(frame.headers, frame.payload) for frame in self._frames]
        except (ParserError, LookupError, TypeError, ValueError):
            return [(b"error", b"A frame of the stream is damaged.")]

    def finish(self) -> list[tuple[bytes, bytes]]:
        return [] if self._is_framed else super().finish()


def _event(headers: dict[str, str], payload: bytes) -> tuple[bytes, bytes]:
    if headers.get(":message-type") == "event":
        return b"", from_base64(from_json(payload)["bytes"])
    kind = headers.get(":exception-type") or headers.get(":error-code") or ""
    status = {"throttlingException": 429, "validationException": 400}.get(kind, 500)
    words = from_json(payload).get("message") if payload else headers.get(":error-message")
    return b"error", to_json({"error": {"type": kind, "message": words, "status_code": status}})
