"""Sends the media that is too large for a request, and the sandbox's files, through a Files API.

An upload is remembered with its asset, so it is made once and can be erased with the asset. The
provider may still lose or expire its copy, in which case the call uploads it again.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Protocol
from weakref import WeakValueDictionary

from multimodal_kit.adapters.chat.encoder import SANDBOX
from multimodal_kit.errors import ProviderError
from multimodal_kit.messages import Attachment, Capabilities, GenerateRequest
from multimodal_kit.net import base64_length
from multimodal_kit.protocols import FileHost, ProviderFile, UploadCache

# Every copy expires, so that one whose record is lost does not stay for ever.
_REMEMBERED_LIFETIME = timedelta(days=30)
_SINGLE_USE_LIFETIME = timedelta(hours=1)
_MARGIN = timedelta(minutes=15)  # a copy must outlast the call that names it

# Calls that may be about to upload the same file take turns.
_upload_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


class Uploader(FileHost, Protocol):
    """The part of `ChatAdapter` that uploads."""

    upload: bool
    capabilities: Capabilities

    @property
    def has_files_api(self) -> bool: ...

    def can_upload(self, mime_type: str) -> bool: ...

    async def upload_file(self, attachment: Attachment, lifetime: timedelta) -> ProviderFile: ...


class Uploads:
    """The uploads of one call. `files` has them by key."""

    def __init__(self, adapter: Uploader, request: GenerateRequest) -> None:
        self._adapter, self._request = adapter, request
        self.files: dict[str, ProviderFile] = {}
        self._unproven: set[str] = set()
        # Only code needs a file's name, and the one that it gets is made from the key.
        self._media = {key: replace(file, filename=None) for key, file in request.media.items()}
        self._media |= {SANDBOX + key: file for key, file in request.sandbox_files.items()}

    async def prepare(self) -> None:
        for key in [*self._chosen(), *(SANDBOX + key for key in self._request.sandbox_files)]:
            self.files[key], fresh = await self._copy(self._media[key], None)
            if not fresh:
                self._unproven.add(key)

    async def replace_missing(self, error: ProviderError) -> bool:
        """Upload again each remembered copy that `error` names, and say whether there was one."""
        if error.status not in (400, 403, 404):
            return False
        gone = [key for key in self._unproven if self.files[key].id.split("/")[-1] in str(error)]
        for key in gone:
            self._unproven.remove(key)
            self.files[key], _ = await self._copy(self._media[key], self.files[key].id)
        return bool(gone)

    def _chosen(self) -> list[str]:
        """The keys to upload: the largest until the rest fit, or all if the application asks."""
        adapter, request, limits = self._adapter, self._request, self._adapter.capabilities
        if not (adapter.has_files_api and (adapter.upload or limits.max_upload_bytes)):
            return []
        sizes = {key: base64_length(len(media.data)) for key, media in request.media.items()}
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
            return await adapter.upload_file(attachment, _SINGLE_USE_LIFETIME), True
        lock_key = asyncio.get_running_loop(), adapter.account, len(attachment.data)
        async with _upload_locks.setdefault(lock_key, asyncio.Lock()):
            known = await cache.get(adapter)
            ending = known and known.expires_at and known.expires_at < datetime.now(UTC) + _MARGIN
            if known and known.id != missing and not ending:
                return known, False
            file = await adapter.upload_file(attachment, _REMEMBERED_LIFETIME)
            return await self._remember(cache, file, known), True

    async def _remember(
        self, cache: UploadCache, file: ProviderFile, stale: ProviderFile | None
    ) -> ProviderFile:
        """Record a new copy. Only one is recorded and can be erased later, so any other goes now."""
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
