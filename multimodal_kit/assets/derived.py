"""Renditions and text that are made once from a source and kept with it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from pydantic_core import from_json, to_json

from multimodal_kit._tasks import uninterrupted
from multimodal_kit.messages import Attachment
from multimodal_kit.storage import Blobs, Database, derived_rows
from multimodal_kit.storage.blobs import new_id
from multimodal_kit.storage.cache import Cache

_DESCRIBED = ("mime_type", "filename", "width", "height", "duration")
_OVERHEAD = 500  # bytes that an empty value takes in the cache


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
        value = await asyncio.to_thread(self._load, *row)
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
        blob = new_id() if value.pieces else None
        if blob:
            await asyncio.to_thread(self._blobs.put, blob, [piece.data for piece in value.pieces])
        pieces = [(len(p.data), {n: getattr(p, n) for n in _DESCRIBED}) for p in value.pieces]
        data = to_json({"text": value.text, "pieces": pieces})
        if await self._db.write(derived_rows.insert, source, name, data, blob):
            self._remember(source, name, value)
        elif blob:
            await asyncio.to_thread(self._blobs.remove, blob)

    def _load(self, data: bytes, blob: str | None) -> Derived:
        row = from_json(data)
        if blob is None:
            return Derived(text=row["text"])
        with self._blobs.open(blob) as file:
            pieces = [Attachment(file.read(size), **fields) for size, fields in row["pieces"]]
        return Derived(pieces, row["text"])

    def _remember(self, source: str, name: str, value: Derived) -> None:
        weight = _OVERHEAD + len(value.text) + sum(len(piece.data) for piece in value.pieces)
        self._cache.put((source, name), value, weight)
