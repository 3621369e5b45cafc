"""What every adapter of an HTTP service shares: its address, its key, its price and its files.

A key from the environment is sent only to its provider's own address. Otherwise a `base_url` that
points at a proxy, or at a mistyped host, would be handed a key that was never meant for it.
"""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property, partial
from importlib import import_module
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypedDict, Unpack
from urllib.parse import SplitResult, quote, urlsplit

from multimodal_kit._tasks import maybe_await
from multimodal_kit.adapters.presets import PRESETS, Preset
from multimodal_kit.errors import (
    AuthenticationError,
    ConfigurationError,
    MultimodalKitError,
    ProviderError,
)
from multimodal_kit.messages import Attachment
from multimodal_kit.net import Call, Service
from multimodal_kit.protocols import ProviderFile
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    import httpx

    from multimodal_kit.adapters.pricing import ListPrice, Price

ApiKey = str | Callable[[], str | Awaitable[str]]
"""A key, or a function that gives one and is asked on each attempt."""


@dataclass(frozen=True)
class Endpoint:
    """Where calls go, and the key that may go with them."""

    preset: Preset
    base_url: str = field(repr=False)
    key: ApiKey = field(repr=False)
    official: bool
    """Whether the address is the provider's own, and not a proxy or a look-alike."""


def find_endpoint(
    provider: str | Preset | None,
    default: str | Preset,
    base_url: str | None,
    api_key: ApiKey | None,
    model: str,
) -> Endpoint:
    """Without a `provider`, a `base_url` that is some preset's selects that preset."""
    if provider is None and base_url:
        provider = next((p for p in PRESETS.values() if _is_home(p, base_url)), None)
    preset = find_preset(provider or default)
    url = base_url or os.environ.get(preset.url_variable or "") or preset.base_url
    sign_in = None
    if preset.cloud:
        from multimodal_kit.adapters.clouds import site_of

        preset, url, official, sign_in = site_of(preset, find_preset(default).adapter, model, url)
        url = _versioned(url, preset.version_path)
    elif url:
        url = _versioned(url, preset.version_path or find_preset(default).version_path)
        official = bool(preset.url_variable) or _is_home(preset, url)
    else:
        raise ConfigurationError(
            f"{preset.name} needs an address. Pass base_url, or set {preset.url_variable}."
        )
    if api_key is None and official:
        api_key = next(filter(None, map(os.environ.get, preset.key_variables)), sign_in)
        if api_key is None and preset.needs_key:
            setting = "".join(f", or set {name}" for name in preset.key_variables[:1])
            raise ConfigurationError(f"{preset.name} needs an API key. Pass api_key{setting}.")
    return Endpoint(
        preset, url, api_key if callable(api_key) else (api_key or "").strip(), official
    )


def find_preset(provider: str | Preset) -> Preset:
    if isinstance(provider, Preset):
        return provider
    if provider not in PRESETS:
        raise ConfigurationError(
            f"There is no provider named {provider!r}. Choose from {', '.join(sorted(PRESETS))}, "
            "or use OpenAIChat(model, base_url=...) for any other compatible server."
        )
    return PRESETS[provider]


def adapter_class(name: str) -> Any:
    """The class that a preset or another adapter refers to by name. It is imported on first use."""
    return getattr(import_module("multimodal_kit.adapters"), name)


def _versioned(url: str, version_path: str) -> str:
    """The address with the API's version added, unless it already has one."""
    parts = _parts(url)
    if not version_path or re.search(r"/(v\d|deployments/)", parts.path):
        return url
    return parts._replace(path=parts.path.rstrip("/") + version_path).geturl()


def _is_home(preset: Preset, url: str) -> bool:
    """Whether the address is the provider's own.

    Never so for a server that users run, as a port on localhost does not say what is behind it.
    """
    fixed = preset.base_url if preset.url_variable is None else None
    return fixed is not None and _parts(url)[:2] == _parts(fixed)[:2]


def _parts(url: str) -> SplitResult:
    try:
        return urlsplit(url.strip())
    except ValueError:
        raise ConfigurationError("The base_url is malformed.") from None


class HttpOptions(TypedDict, total=False):
    """The defaults are in `multimodal_kit.limits`. Times are in seconds."""

    http_client: "httpx.AsyncClient | None"
    max_retries: int
    timeout: float
    stall_timeout: float
    max_event_bytes: int
    fast: bool


class HostedOptions(HttpOptions, total=False):
    """The keyword arguments of `HostedAdapter`."""

    provider: str | Preset | None
    api_key: ApiKey | None
    base_url: str | None
    headers: Mapping[str, str] | None
    price: "Price | None"


class HostedAdapter:
    """One model of one provider. It may be used from several event loops."""

    default_provider: str | Preset
    key_header: ClassVar[str | None] = None
    """The header for the key, where the API has its own whoever serves it."""
    fixed_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        model: str,
        *,
        provider: str | Preset | None = None,
        api_key: ApiKey | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        price: "Price | None" = None,
        **http: Unpack[HttpOptions],
    ) -> None:
        if not model:
            raise ConfigurationError(f"{type(self).__name__} needs a model's name.")
        self.model = model
        self.endpoint = endpoint = find_endpoint(
            provider, self.default_provider, base_url, api_key, model
        )
        self.preset = self.dialect(endpoint.preset)
        self.id = f"{self.preset.name}:{model}"
        self.extra_headers = dict(headers or {})
        fixed_key = "" if callable(endpoint.key) else endpoint.key
        credential = self.credential(fixed_key) if fixed_key else {}
        self.service = Service(
            self.id,
            endpoint.base_url,
            headers={**self.fixed_headers, **credential, **self.extra_headers},
            secrets=[fixed_key, *self.extra_headers.values()],
            sign_in=partial(self._sign_in, endpoint.key) if callable(endpoint.key) else None,
            **http,
        )
        self._price = price
        self._list_price: ListPrice | None = None
        if price is None and endpoint.official and self.preset.prices:
            from multimodal_kit.adapters import pricing

            self._list_price = pricing.ListPrice(self.preset.prices, model)

    def dialect(self, preset: Preset) -> Preset:
        """The preset to follow, which a subclass may adjust to its address and model."""
        return preset

    def credential(self, key: str) -> dict[str, str]:
        """The header that carries a key."""
        name = self.key_header or self.preset.key_header
        if self.preset.cloud:  # whose tokens, unlike Azure's keys, are always bearer tokens
            name = "authorization" if callable(self.endpoint.key) else self.preset.key_header
        return {name: f"Bearer {key}" if name == "authorization" else key}

    async def _sign_in(self, ask: Callable[[], str | Awaitable[str]]) -> dict[str, str]:
        """A plain function is asked in a thread, since it may have to fetch its token."""
        try:
            async with asyncio.timeout(self.service.timeout):
                given = ask() if iscoroutinefunction(ask) else await asyncio.to_thread(ask)
                key: object = await maybe_await(given)
        except MultimodalKitError:
            raise
        except Exception as cause:
            error = AuthenticationError(f"{self.id} could not sign in: {cause!r}")
            error.sent = False
            raise error from cause
        if not isinstance(key, str) or not key.strip():
            raise ConfigurationError(
                f"The api_key function of {self.id} must return a key, as a str that is not empty."
            )
        return self.credential(key.strip())

    @property
    def has_own_price(self) -> bool:
        """Whether the application gave a price, in place of the list's."""
        return self._price is not None

    def cost(self, usage: Usage) -> Decimal | None:
        """US dollars, or `None` when the price is unknown."""
        price = self._price or self._list_price
        return price.cost(usage) if price else None

    async def priced(self, usage: Usage) -> Usage:
        """`usage` with its cost: by the user's price, else as billed, else by the list price."""
        if self._list_price and usage.cost is None:
            await self._list_price.load()
        elif self._price is None:
            return usage
        return usage.model_copy(update={"cost": self.cost(usage)})

    async def aclose(self) -> None:
        """Close the adapter's own connections. An `http_client` that was passed in stays open."""
        await self.service.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"


@contextmanager
def spending() -> Iterator[list[Usage]]:
    """Collects the usage of several requests, so that if one fails its error reports them all."""
    used: list[Usage] = []
    try:
        yield used
    except ProviderError as error:
        error.usage = Usage.sum(used) if used else None
        raise


class FileHostAdapter(HostedAdapter):
    """An adapter whose provider may have a Files API, in which it makes and erases copies."""

    @property
    def has_files_api(self) -> bool:
        return self.preset.files

    @property
    def uploads_for_code(self) -> bool:
        """Whether the sandbox's files go through the Files API, and not inside the request."""
        return True

    def can_upload(self, mime_type: str) -> bool:
        """Whether a request can name a file of this type in the Files API."""
        return False

    async def upload_file(self, attachment: Attachment, lifetime: timedelta) -> ProviderFile:
        """Copy media to the Files API. Needed only where `can_upload` says yes."""
        raise NotImplementedError

    async def post_file(
        self, attachment: Attachment, form: Mapping[str, object], lifetime: timedelta
    ) -> ProviderFile:
        """Upload as a multipart form, under its name or else one that says only what type it is."""
        expires_at = datetime.now(UTC) + lifetime
        name = attachment.filename or f"file.{attachment.mime_type.rpartition('/')[2]}"
        file = replace(attachment, filename=name)
        response = await self.service.send(Call("files", form=form, files=[("file", file)]))
        with response.reading() as data:
            return ProviderFile(account=self.account, id=data["id"], expires_at=expires_at)

    async def delete_file(self, file: ProviderFile) -> None:
        """Remove a copy from the Files API. One that is already gone is no error."""
        path = f"files/{quote(file.id.removeprefix('files/'), safe='')}"
        try:
            await self.service.send(Call(path, "DELETE"))
        except ProviderError as error:
            # Gemini answers 403 for a file that it no longer has.
            if error.status != 404 and "may not exist" not in str(error):
                raise

    @cached_property
    def account(self) -> str:
        """The provider's name and a hash of its address and key."""
        from hashlib import sha256

        key = self.endpoint.key
        if callable(key):  # its keys change, so it is known by its name
            key = getattr(key, "__qualname__", type(key).__qualname__)
        identity = f"{self.endpoint.base_url.rstrip('/')} {key} {self.extra_headers}"
        return f"{self.preset.name}:{sha256(identity.encode()).hexdigest()[:24]}"
