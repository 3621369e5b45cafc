"""The storage that all the sessions and libraries of one store share.

`StorageBackend` joins the database and the blobs with the two things that are kept beside each
file: what was derived from it, and its copies at providers. Erasure goes through it, so that all
four are removed together.
"""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, Concatenate
from weakref import WeakValueDictionary

from pydantic_core import from_json, to_json

from multimodal_kit._tasks import gather_or_cancel, uninterrupted
from multimodal_kit.errors import DamagedMediaError, ProviderError, StorageError
from multimodal_kit.limits import MB, Limits
from multimodal_kit.messages import Attachment
from multimodal_kit.protocols import FileHost, ProviderFile, UploadCache
from multimodal_kit.storage import Blobs, Database, EncryptionKey, Location, asset_sql, open_storage
from multimodal_kit.storage.asset_sql import SweptError
from multimodal_kit.storage.blobs import OWNER_DIGITS, Blob, new_blob_name, off_loop, written_at
from multimodal_kit.storage.cache import Cache
from multimodal_kit.storage.database import P
from multimodal_kit.storage.erasure import Erased, erase_owner
from multimodal_kit.storage.sql import Connection

_DESCRIBED = ("mime_type", "filename", "width", "height", "duration")
_OVERHEAD = 500  # bytes that an empty value takes in the cache
_NO_BLOB = Blob(None, 0, b"")


@dataclass(frozen=True)
class Derived:
    """Something that was made from a file and is kept with it, such as a rendition or its OCR."""

    pieces: Sequence[Attachment] = ()
    text: str = ""


class DerivedStore:
    """Derived values, by the id of their source and a name, with the recent ones in memory.

    All the pieces of one value share a blob, and the value's row gives their sizes and types.
    """

    def __init__(self, db: Database, blobs: Blobs, cache_bytes: int) -> None:
        self._db, self._blobs = db, blobs
        self._cache = Cache[tuple[str, str], Derived](cache_bytes)
        self._making = WeakValueDictionary[tuple[object, str, str], asyncio.Lock]()

    async def get(self, source: str, name: str) -> Derived | None:
        if cached := self._cache.get((source, name)):
            return cached
        row = await self._db.read(asset_sql.find_derived, source, name)
        if row is None:
            return None
        try:
            value = await off_loop(self._blobs, self._load, *row)
        except (DamagedMediaError, ValueError, LookupError, TypeError):  # the last three: its row
            await self._db.write(asset_sql.drop_derived, source, row[1], name)
            return None
        self._remember(source, name, value)
        return value

    async def get_or_make(
        self, source: str, name: str, make: Callable[[], Awaitable[Derived]]
    ) -> Derived:
        """Tasks that ask for the same value at once wait for the first, so it is paid for once."""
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
            if await self._db.write(asset_sql.insert_derived, source, name, data, blob):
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


_MARGIN = timedelta(minutes=10)  # a copy must outlast the call that names it


class ProviderFiles:
    """The record of files that were uploaded to providers, so that each can be reused and erased."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self.hosts: dict[str, FileHost] = {}
        """The accounts that this process has used. Credentials are never stored."""

    def of(self, source: str, name: str) -> UploadCache:
        return _Copies(self, source, name)

    async def remove_pending(self, *hosts: FileHost) -> list[ProviderFile]:
        """Remove the copies of erased assets, and return those that are still out there."""
        reachable = self.hosts | {host.account: host for host in hosts}
        left = []
        for row, data in await self.db.read(asset_sql.pending_files):
            file = ProviderFile.model_validate_json(data)
            if _has_expired(file, timedelta()) or await _removed(file, reachable):
                await self.db.write(asset_sql.forget_file, row)
            else:
                left.append(file)
        return left


@dataclass(frozen=True)
class _Copies:
    """The `UploadCache` of one form of one file."""

    files: ProviderFiles
    source: str
    name: str

    async def get(self, host: FileHost) -> ProviderFile | None:
        self.files.hosts[host.account] = host
        data = await self.files.db.read(asset_sql.find_file, self.source, self.name, host.account)
        file = ProviderFile.model_validate_json(data) if data else None
        return None if file and _has_expired(file, _MARGIN) else file

    async def put(self, host: FileHost, file: ProviderFile) -> None:
        self.files.hosts[host.account] = host
        data = file.model_dump_json().encode()
        await self.files.db.write(asset_sql.insert_file, self.source, self.name, host.account, data)


def _has_expired(file: ProviderFile, margin: timedelta) -> bool:
    return file.expires_at is not None and file.expires_at <= datetime.now(UTC) + margin


async def _removed(file: ProviderFile, reachable: dict[str, FileHost]) -> bool:
    if file.account not in reachable:
        return False
    try:
        await reachable[file.account].delete_file(file)
    except ProviderError as error:
        if error.is_outage:  # its other files would each wait to fail in the same way
            del reachable[file.account]
        return False
    return True


_DEFAULT_LIMITS = Limits()
_REMOVERS = 4
_BATCH = 500


@dataclass(frozen=True)
class Erasure:
    """What a deletion did."""

    assets: int
    pending: Sequence[ProviderFile]
    """The store's copies at providers that could not be removed yet."""
    forks: Sequence[str] = ()
    """The ids of the user's sessions that still hold some of it, being related by `fork`."""


class StorageBackend:
    """The database and the blobs of one store. Its arguments are those of `Store`."""

    def __init__(
        self,
        url: Location | None,
        database: Location | None,
        storage_options: Mapping[str, Any] | None,
        encryption_key: EncryptionKey | None,
        url_signer: Callable[[Any, int], str | Awaitable[str]] | None,
        limits: Limits | None,
    ) -> None:
        self.in_memory = url is None
        self.limits, self.url_signer = limits or _DEFAULT_LIMITS, url_signer
        self._url, self._options = str(url), storage_options or {}
        self.db, self.blobs = open_storage(
            url, database, self._options, encryption_key, self.limits
        )
        self.derived = DerivedStore(self.db, self.blobs, self.limits.cache_bytes)
        self.provider_files = ProviderFiles(self.db)
        self.on_erasure: list[Callable[[Erased], None]] = []

    def options_for(self, location: str) -> Mapping[str, Any]:
        """`storage_options`, unless they are meant for another kind of file system."""
        protocol, is_url, _ = self._url.partition("://")
        ours = not is_url or protocol == "file" or location.startswith(f"{protocol}://")
        return self._options if ours else {}

    async def erase(
        self, rows: Callable[Concatenate[Connection, P], Erased], *args: P.args, **kwargs: P.kwargs
    ) -> Erasure:
        """Remove rows, then all that they named: cached values, blobs and providers' copies."""

        async def locally() -> Erased:
            erased = await self.erase_rows(rows, *args, **kwargs)
            await self.remove_erased(erased.owner_id)
            await self.db.scrub(thorough=False)
            return erased

        erased = await uninterrupted(locally())
        return Erasure(erased.keys, await self.provider_files.remove_pending(), erased.forks)

    async def erase_owner(self, owner_id: str) -> Erasure:
        """`erase`, and also what killed writers and the database's own files still hold."""
        erasure = await self.erase(erase_owner, owner_id)
        await self.remove_orphans(owner_id, 0)
        await off_loop(self.blobs, self.blobs.remove_folder, owner_id)
        await self.db.scrub(thorough=True)
        return erasure

    async def erase_rows(
        self, rows: Callable[Concatenate[Connection, P], Erased], *args: P.args, **kwargs: P.kwargs
    ) -> Erased:
        erased = await self.db.write(rows, *args, **kwargs)
        self.derived.forget(erased.sources)
        for forget in self.on_erasure:
            forget(erased)
        return erased

    async def remove_erased(self, owner_id: str | None) -> int:
        """Remove the blobs of erased rows, with any that an earlier erasure could not."""
        if names := await self.db.read(asset_sql.erased_blobs, owner_id):
            await self._remove(names)
            await self.db.write(asset_sql.forget_blobs, names)
        return len(names)

    async def remove_orphans(self, owner_id: str | None, grace: float) -> int:
        """Remove the blobs that no row names, unless they were begun in the last `grace` seconds."""
        newest = time.time() - grace if grace else float("inf")
        names, count = (name for name in self.blobs.names(owner_id) if written_at(name) < newest), 0
        while batch := await off_loop(self.blobs, lambda: list(islice(names, _BATCH))):
            orphans = await self.db.write(asset_sql.orphans_among, batch)
            await self._remove(orphans)
            count += len(orphans)
        return count

    async def mend(self, content: asset_sql.Content, spare: str | None) -> bool:
        """Put a new copy of the same bytes in place of a damaged one. False if there is no need."""
        if self.in_memory or not spare or await off_loop(self.blobs, self.is_intact, content.blob):
            return False
        mended = await self.db.write(asset_sql.replace_blob, content, spare)
        await self.remove_erased(spare[:OWNER_DIGITS])
        return mended

    def is_intact(self, blob: Blob) -> bool:
        """Whether the whole blob matches its checksums. This blocks while it is read."""
        try:
            with self.blobs.open(blob, "a file") as file:
                while file.read(MB):
                    pass
        except DamagedMediaError:
            return False
        return True

    async def _remove(self, names: Sequence[str]) -> None:
        def remove(share: Sequence[str]) -> None:
            for name in share:
                self.blobs.remove(name)

        shares = [names[start::_REMOVERS] for start in range(min(_REMOVERS, len(names)))]
        await gather_or_cancel(off_loop(self.blobs, remove, share) for share in shares)
