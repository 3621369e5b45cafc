"""The I/O of every chat adapter."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Unpack
from urllib.parse import quote, urlsplit
from weakref import WeakValueDictionary

from multimodal_kit.adapters.catalog import known_capabilities
from multimodal_kit.adapters.chat.decoder import LARGE, Decoder
from multimodal_kit.adapters.chat.encoder import Encoder
from multimodal_kit.adapters.hosted import HostedAdapter, HostedOptions
from multimodal_kit.errors import ProviderError
from multimodal_kit.events import ResponseEnd, StreamEvent
from multimodal_kit.messages import Attachment, Capabilities, GenerateRequest, GenerateResponse
from multimodal_kit.net import Base64
from multimodal_kit.net.calls import SHAPE_ERRORS, Call
from multimodal_kit.net.failures import provider_request_id
from multimodal_kit.net.service import Retries
from multimodal_kit.protocols import ProviderFile, UploadCache
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.protocols import ProviderFile


class ChatAdapter(HostedAdapter):
    """A chat model. A subclass names its API's codec.

    `capabilities` replaces what is known of the model. `upload=True` sends all media that it can
    through the provider's Files API, and not only what is too big. `cache=False` stops asking
    for prompt caching, where it must be asked for.
    """

    api: ClassVar[str]
    encoder: ClassVar[type[Encoder]]
    decoder: ClassVar[type[Decoder]]

    def __init__(
        self,
        model: str,
        *,
        capabilities: Capabilities | None = None,
        upload: bool = False,
        cache: bool = True,
        **options: Unpack[HostedOptions],
    ) -> None:
        super().__init__(model, **options)
        self.upload, self.cache = upload, cache
        self.capabilities = capabilities or self._default_capabilities()
        host = urlsplit(self.endpoint.base_url).hostname
        self.provider_id = f"{self.api}:{model}@{host}"
        """The `Echo.provider` of its signatures: only the same model at the same host takes them."""

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        uploads, retries = await self._uploads(request), Retries(self.service.max_retries)
        wasted = None
        while True:
            call, decoder = self._call(request, uploads, stream=False), self.decoder(self.service)
            try:
                async with self.service.open(call, streamed=False) as attempt:
                    response = await attempt.whole()
                await decoder.read(response)
                return await self._response(request, decoder, response.headers, wasted)
            except ProviderError as error:
                wasted = error.usage = await self._add_reported(wasted, decoder)
                if not (uploads and await uploads.replace_missing(error)):
                    await retries.wait_or_raise(error)

    async def stream(self, request: GenerateRequest) -> AsyncGenerator[StreamEvent, None]:
        """Yield deltas and then one `ResponseEnd`. Nothing is retried after the first delta."""
        uploads, retries = await self._uploads(request), Retries(self.service.max_retries)
        wasted, delivered = None, False
        while True:
            call, decoder = self._call(request, uploads, stream=True), self.decoder(self.service)
            try:
                async with self.service.open(call) as attempt:
                    chunk = b"?"
                    while chunk and not decoder.ended:
                        chunk = await attempt.read()
                        small = len(chunk) + decoder.parser.held < LARGE
                        for delta in (
                            decoder.feed(chunk) if small else await decoder.feed_large(chunk)
                        ):
                            delivered = True
                            yield delta
                    await attempt.drain()
                answer = await self._response(request, decoder, attempt.headers, wasted)
                break
            except ProviderError as error:
                wasted = error.usage = await self._add_reported(wasted, decoder)
                if delivered:
                    raise
                if not (uploads and await uploads.replace_missing(error)):
                    await retries.wait_or_raise(error)
        yield ResponseEnd(answer)

    def carries(self, mime_type: str) -> bool:
        """Whether the API has a way to send this type."""
        return True

    def can_upload(self, mime_type: str) -> bool:
        """Whether a request can name a file of this type in the Files API."""
        return False

    async def upload_file(self, attachment: Attachment, lifetime: timedelta) -> "ProviderFile":
        """Copy media to the Files API. Needed only where `can_upload` says yes."""
        raise NotImplementedError

    async def post_file(
        self, attachment: Attachment, form: Mapping[str, object], lifetime: timedelta
    ) -> "ProviderFile":
        """Upload as a multipart form, under a name that says only what type it is."""
        from multimodal_kit.protocols import ProviderFile

        expires_at = datetime.now(UTC) + lifetime
        file = replace(attachment, filename=f"file.{attachment.mime_type.rpartition('/')[2]}")
        response = await self.service.send(Call("files", form=form, files=[("file", file)]))
        with response.reading() as data:
            return ProviderFile(account=self.account, id=data["id"], expires_at=expires_at)

    async def delete_file(self, file: "ProviderFile") -> None:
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

        identity = f"{self.endpoint.base_url.rstrip('/')} {self.endpoint.key} {self.extra_headers}"
        return f"{self.preset.name}:{sha256(identity.encode()).hexdigest()[:24]}"

    def _default_capabilities(self) -> Capabilities:
        known = known_capabilities(self.model)
        fields = dict(self.preset.capabilities)
        types = known.input_types & fields.get("input_types", known.input_types)
        fields["input_types"] = frozenset(filter(self.carries, types))
        if not self.preset.files:
            fields["max_upload_bytes"] = 0
        return replace(known, **fields)

    async def _uploads(self, request: GenerateRequest) -> "Uploads | None":
        wanted = self.upload or self.capabilities.max_upload_bytes
        if not (request.media and self.preset.files and wanted):
            return None

        uploads = Uploads(self, request)
        await uploads.prepare()
        return uploads

    def _call(self, request: GenerateRequest, uploads: "Uploads | None", *, stream: bool) -> Call:
        return self.encoder(self, request, uploads.files if uploads else {}).call(stream=stream)

    async def _response(
        self,
        request: GenerateRequest,
        decoder: Decoder,
        headers: Mapping[str, str],
        wasted: Usage | None,
    ) -> GenerateResponse:
        (message, media, reason), usage = await decoder.finish(request, self.provider_id)
        if request.media or media:
            counts = _media_counts("input", request.media) | _media_counts("output", media)
            usage = usage.model_copy(update=counts)
        usage = await self.priced(usage)
        return GenerateResponse(
            message,
            media,
            reason,
            usage + wasted if wasted else usage,
            self.id,
            provider_request_id(headers),
            measures_request=not wasted,
        )

    async def _add_reported(self, wasted: Usage | None, failed: Decoder) -> Usage | None:
        """What the failed attempts have used, as far as the provider has said."""
        with suppress(*SHAPE_ERRORS):
            if (usage := failed.usage()).input_tokens is not None:
                usage = await self.priced(usage)
                return usage + wasted if wasted else usage
        return wasted


def _media_counts(side: str, media: Mapping[str, Attachment]) -> dict[str, float]:
    sounds = [item for item in media.values() if item.mime_type.startswith("audio/")]
    return {
        f"{side}_images": sum(item.mime_type.startswith("image/") for item in media.values()),
        f"{side}_audio_seconds": float(sum(item.duration or 0 for item in sounds)),
    }


# Every copy expires, so that one whose record is lost does not stay for ever.
_REMEMBERED = timedelta(days=30)
_USED_ONCE = timedelta(hours=1)
_MARGIN = timedelta(minutes=15)  # a copy must outlast the call that names it

# Calls that may be about to upload the same file take turns.
_turns: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


class Uploads:
    """The uploads of one call. `files` has them by key."""

    def __init__(self, adapter: "ChatAdapter", request: GenerateRequest) -> None:
        self._adapter, self._request = adapter, request
        self.files: dict[str, ProviderFile] = {}
        self._unproven: set[str] = set()

    async def prepare(self) -> None:
        for key in self._chosen():
            attachment = self._request.media[key]
            self.files[key], fresh = await self._copy(attachment, None)
            if not fresh:
                self._unproven.add(key)

    async def replace_missing(self, error: ProviderError) -> bool:
        """Upload again each remembered copy that `error` names, and say whether there was one."""
        if error.status not in (400, 403, 404):
            return False
        gone = [key for key in self._unproven if self.files[key].id.split("/")[-1] in str(error)]
        for key in gone:
            self._unproven.remove(key)
            self.files[key], _ = await self._copy(self._request.media[key], self.files[key].id)
        return bool(gone)

    def _chosen(self) -> list[str]:
        """All that can go if the application opted in; else the largest, until the rest fits."""
        adapter, request, limits = self._adapter, self._request, self._adapter.capabilities
        sizes = {key: len(Base64(media.data)) for key, media in request.media.items()}
        inline = sum(sizes.values()) + sum(len(message.text) for message in request.messages)
        chosen = []
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
            mime_type = request.media[key].mime_type
            too_big = inline > limits.max_request_bytes or (
                mime_type.startswith("image/") and sizes[key] > limits.max_image_bytes
            )
            if (adapter.upload or too_big) and adapter.can_upload(mime_type):
                chosen.append(key)
                inline -= sizes[key]
        return chosen

    async def _copy(self, attachment: Attachment, missing: str | None) -> tuple[ProviderFile, bool]:
        """A usable copy other than `missing`, and whether it was made just now."""
        adapter, cache = self._adapter, attachment.uploads
        if cache is None:
            return await adapter.upload_file(attachment, _USED_ONCE), True
        likeness = asyncio.get_running_loop(), adapter.account, len(attachment.data)
        async with _turns.setdefault(likeness, asyncio.Lock()):
            known = await cache.get(adapter)
            ending = known and known.expires_at and known.expires_at < datetime.now(UTC) + _MARGIN
            if known and known.id != missing and not ending:
                return known, False
            file = await adapter.upload_file(attachment, _REMEMBERED)
            return await self._remember(cache, file, known), True

    async def _remember(
        self, cache: UploadCache, file: ProviderFile, stale: ProviderFile | None
    ) -> ProviderFile:
        """Only a remembered copy can be erased later, so any other is deleted now."""
        spare: ProviderFile | None = file
        try:
            rival = await cache.get(self._adapter)
            if rival and (stale is None or rival.id != stale.id):  # another process was quicker
                return rival
            await cache.put(self._adapter, file)
            spare = stale
            return file
        finally:
            if spare:
                with suppress(ProviderError):
                    await self._adapter.delete_file(spare)
