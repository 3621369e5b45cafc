"""What the hosted OCR and video engines share: credentials, inputs, jobs and prices.

These services differ from model providers in three ways. They take OAuth tokens that expire, some
answer through a job that must be polled, and they bill by the page or the minute. `HostedReader`
handles those, so that each engine only builds its request and turns the reply into a `Reading`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, Unpack

from multimodal_kit._tasks import maybe_await
from multimodal_kit.adapters.hosted import HostedAdapter, HttpOptions
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.errors import (
    AuthenticationError,
    ConfigurationError,
    MediaLimitError,
    ProviderError,
)
from multimodal_kit.messages import Attachment, Finding, Reading
from multimodal_kit.net import Call, Response
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.adapters.images.base import InputLimits

Json = Mapping[str, Any]
Token = str | Callable[[], str | Awaitable[str]]


class ReaderOptions(HttpOptions, total=False):
    api_key: str | None
    token: Token | None
    """An OAuth access token, or a function that gives one and is called for each request."""
    base_url: str | None
    headers: Mapping[str, str] | None
    unit_price: Decimal | float | str | None
    """US dollars for each image or page, or each minute of video that is begun."""
    poll_interval: float
    """The first wait for a job, in seconds."""


class HostedReader(HostedAdapter):
    """A service that reads images, PDFs or video."""

    input_limits: "InputLimits"
    max_file_bytes = 0
    """Of a PDF or a video, which goes as it is."""

    def __init__(self, model: str, preset: Preset, **settings: Unpack[ReaderOptions]) -> None:
        hosted: dict[str, Any] = dict(settings)
        self._token: Token | None = hosted.pop("token", None)
        self._unit_price = hosted.pop("unit_price", None)
        self._poll_interval = hosted.pop("poll_interval", 1)
        if self._token:
            if hosted.get("api_key"):
                raise ConfigurationError(f"Give {preset.name} an api_key or a token, not both.")
            hosted["api_key"] = ""
        self.default_provider = replace(preset, needs_key=False)
        super().__init__(model, **hosted)
        if self.endpoint.official and not (self._token or self.endpoint.key):
            setting = "".join(f", or set {name}" for name in preset.key_variables[:1])
            raise ConfigurationError(
                f"{self.id} needs a credential. Pass api_key or token{setting}."
            )

    async def send(self, call: Call) -> Response:
        """`Service.send`, with a fresh token if the engine was given one."""
        return await self._authorized(self.service.send, call)

    async def wait_for(self, path: str, done: Callable[[Json], bool]) -> Response:
        """Poll the job at `path` until `done`."""

        def finished(response: Response) -> bool:
            with response.reading() as data:
                return done(data)

        await asyncio.sleep(self._poll_interval)
        poll = partial(self.service.poll, done=finished, interval=self._poll_interval)
        try:
            return await self._authorized(poll, Call(path, "GET"))
        except AuthenticationError:
            if not callable(self._token):
                raise
        return await self._authorized(poll, Call(path, "GET"))  # the token ran out meanwhile

    async def interpret(self, response: Response, read: Callable[[Json], Reading]) -> Reading:
        """Apply `read` to the JSON off the event loop, as a page can have thousands of words."""

        def work() -> Reading:
            with response.reading() as data:
                return read(data)

        return await asyncio.to_thread(work)

    async def fitted(self, file: Attachment) -> Attachment:
        """An image upright, without metadata and within the limits; a PDF as it is."""
        if self.max_file_bytes and file.mime_type == "application/pdf":
            return self.within_limit(file)
        from multimodal_kit.adapters.images.base import fit_inputs  # it imports Pillow

        images, _ = await asyncio.to_thread(fit_inputs, [file], None, self.input_limits)
        return images[0]

    def within_limit(self, file: Attachment) -> Attachment:
        if len(file.data) > self.max_file_bytes:
            raise MediaLimitError(
                f"{self.id} takes files of up to {self.max_file_bytes:,} bytes (max_file_bytes), "
                f"and this one has {len(file.data):,}. Send it in parts."
            )
        return file

    def usage_for(self, units: int | None, images: int = 0) -> Usage:
        """The usage of so many billed pages or minutes, which `None` says are unknown."""
        cost = None
        if self._unit_price is not None and units is not None:
            cost = Decimal(str(self._unit_price)) * units
        return Usage(input_tokens=0, output_tokens=0, input_images=images, cost=cost)

    async def _authorized(
        self, send: Callable[[Call], Awaitable[Response]], call: Call
    ) -> Response:
        if not self._token:
            return await send(call)
        token = await self._fresh_token(self._token)
        try:
            return await send(replace(call, headers={"authorization": f"Bearer {token}"}))
        except ProviderError as error:
            error.args = (str(error).replace(token, "[redacted]"),)
            raise

    async def _fresh_token(self, source: Token) -> str:
        # The vendors' credential objects refresh with blocking calls.
        token = await maybe_await(await asyncio.to_thread(source)) if callable(source) else source
        token = token.strip() if isinstance(token, str) else ""
        if not (token and token.isascii() and token.isprintable()):
            raise ConfigurationError(
                f"The token for {self.id} must be one line of text, such as credentials.token."
            )
        return token


def name_with_settings(name: str, *settings: str) -> str:
    """A model's name with the settings that change its readings, which are stored by `id`."""
    return "+".join(filter(None, (name, *settings)))


def bounding_box(
    points: Sequence[tuple[float, float]], width: float = 1, height: float = 1
) -> tuple[float, float, float, float] | None:
    """The box around the points, as fractions of the page."""
    if not (points and width and height):
        return None
    xs = [min(1, max(0, x / width)) for x, _ in points]
    ys = [min(1, max(0, y / height)) for _, y in points]
    return min(xs), min(ys), max(xs), max(ys)


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def reading_of(lines: Sequence[Finding], **fields: Any) -> Reading:
    """A reading of these lines, with their mean confidence."""
    fields.setdefault("text", "\n".join(line.text for line in lines))
    confidence = mean(line.confidence for line in lines)
    return Reading(segments=tuple(lines), confidence=confidence, **fields)
