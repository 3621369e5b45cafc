"""Which address a call goes to, and which key may go with it."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import SplitResult, urlsplit

from multimodal_kit.adapters.presets import PRESETS, Preset
from multimodal_kit.errors import ConfigurationError


@dataclass(frozen=True)
class Endpoint:
    preset: Preset
    base_url: str = field(repr=False)
    key: str = field(repr=False)
    official: bool
    """Whether the address is the provider's own, and not a proxy or a look-alike."""


def find_endpoint(
    provider: str | Preset | None, default: str | Preset, base_url: str | None, api_key: str | None
) -> Endpoint:
    """Without a `provider`, a `base_url` that is some preset's selects that preset."""
    if provider is None and base_url:
        provider = next((p for p in PRESETS.values() if _is_home(p, base_url)), None)
    preset = find_preset(provider or default)
    url = base_url or os.environ.get(preset.url_variable or "") or preset.base_url
    if not url:
        raise ConfigurationError(
            f"{preset.name} needs an address. Pass base_url, or set {preset.url_variable}."
        )
    url = _versioned(url, preset.version_path or find_preset(default).version_path)
    official = bool(preset.url_variable) or _is_home(preset, url)
    if api_key is None and official:
        api_key = next(filter(None, map(os.environ.get, preset.key_variables)), None)
        if api_key is None and preset.needs_key:
            setting = "".join(f", or set {name}" for name in preset.key_variables[:1])
            raise ConfigurationError(f"{preset.name} needs an API key. Pass api_key{setting}.")
    return Endpoint(preset, url, (api_key or "").strip(), official)


def find_preset(provider: str | Preset) -> Preset:
    if isinstance(provider, Preset):
        return provider
    if provider not in PRESETS:
        raise ConfigurationError(
            f"There is no provider named {provider!r}. Choose from {', '.join(sorted(PRESETS))}, "
            "or use OpenAIChat(model, base_url=...) for any other compatible server."
        )
    return PRESETS[provider]


def _versioned(url: str, version_path: str) -> str:
    parts = _parts(url)
    if not version_path or re.search(r"/(v\d|deployments/)", parts.path):
        return url
    return parts._replace(path=parts.path.rstrip("/") + version_path).geturl()


def _is_home(preset: Preset, url: str) -> bool:
    """A port on localhost does not say which server is behind it."""
    fixed = preset.base_url if preset.url_variable is None else None
    return fixed is not None and _parts(url)[:2] == _parts(fixed)[:2]


def _parts(url: str) -> SplitResult:
    try:
        return urlsplit(url.strip())
    except ValueError:
        raise ConfigurationError("The base_url is malformed.") from None
