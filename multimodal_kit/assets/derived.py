"""Renditions and text that are made once from a source and kept with it."""

import asyncio
import io
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from pydantic_core import from_json, to_json

from multimodal_kit._tasks import uninterrupted
from multimodal_kit.errors import DamagedMediaError, StorageError
from multimodal_kit.messages import Attachment
from multimodal_kit.storage import Blobs, Database, derived_rows
from multimodal_kit.storage.blob_rows import SweptError
from multimodal_kit.storage.blobs import Blob, new_blob_name, off_loop
from multimodal_kit.storage.cache import Cache

_DESCRIBED = ("mime_type", "filename", "width", "height", "duration")
_OVERHEAD = 500  # bytes that an empty value takes in the cache
_NO_BLOB = Blob(None, 0, b"")


@dataclass(frozen=True)
class Derived:
    pieces: Sequence[Attachment] = ()
    text: str = ""


class DerivedStore:
    """Values by source and name. The pieces of one share a blob, and its row describes them."""

    def __init__(self, db: Database, blobs: Blobs, cache_bytes: int) -> None:
        self._db, self._blobs = db, blobs
        self._cache = Cache[tuple[str, str], Derived](cache_bytes)
        self._making = WeakValueDictionary[tuple[object, str, str], asyncio.Lock]()

    async def get(self, source: str, name: str) -> Derived | None:
        if cached := self._cache.get((source, name)):
            return cached
        row = await self._db.read(derived_rows.find, source, name)
        if row is None:
            return None
        try:
            value = await off_loop(self._blobs, self._load, *row)
        except DamagedMediaError:
            await self._db.write(derived_rows.drop, source, row[1])
            return None
        self._remember(source, name, value)
        return value

    async def get_or_make(
        self, source: str, name: str, make: Callable[[], Awaitable[Derived]]
    ) -> Derived:
        if cached := self._cache.get((source, name)):
            return cached
        job = asyncio.get_running_loop(), source, name
        async with self._making.setdefault(job, asyncio.Lock()):
            value = await self.get(source, name)
            if value is None:
                value = await make()
                await uninterrupted(self._keep(source, name, value))
            return value

    def forget(self, sources: Sequence[str]) -> None:
        gone = set(sources)
        self._cache.discard(lambda key: key[0] in gone)

    async def _keep(self, source: str, name: str, value: Derived) -> None:
        blob = await off_loop(self._blobs, self._put, source, value) if value.pieces else _NO_BLOB
        pieces = [(len(p.data), {n: getattr(p, n) for n in _DESCRIBED}) for p in value.pieces]
        data = to_json({"text": value.text, "pieces": pieces})
        with suppress(SweptError):
            if await self._db.write(derived_rows.insert, source, name, data, blob):
                self._remember(source, name, value)
                return
        if blob.name:
            with suppress(StorageError):  # a blob that no row names is swept later
                await off_loop(self._blobs, self._blobs.remove, blob.name)

    def _put(self, source: str, value: Derived) -> Blob:
        data = b"".join(piece.data for piece in value.pieces)
        return self._blobs.put(new_blob_name(source), io.BytesIO(data), len(data))[0]

    def _load(self, data: bytes, blob: Blob) -> Derived:
        row = from_json(data)
        if blob.name is None:
            return Derived(text=row["text"])
        with self._blobs.open(blob, "a rendition") as file:
            pieces = [Attachment(file.read(size), **fields) for size, fields in row["pieces"]]
        return Derived(pieces, row["text"])

    def _remember(self, source: str, name: str, value: Derived) -> None:
        weight = _OVERHEAD + len(value.text) + sum(len(piece.data) for piece in value.pieces)
        self._cache.put((source, name), value, weight)
