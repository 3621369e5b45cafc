"""Adding files to a space, all or none: first their blobs, then their rows in one transaction."""

import asyncio
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol

from pydantic_core import to_json, to_jsonable_python

from multimodal_kit import media, net
from multimodal_kit._tasks import gather_or_cancel, uninterrupted
from multimodal_kit.assets._backend import StorageBackend
from multimodal_kit.assets.asset import Asset
from multimodal_kit.assets.pages import keep_pages
from multimodal_kit.assets.source import Media, Reference, Url, is_picture, is_raw_media
from multimodal_kit.errors import (
    AssetKeyError,
    ConfigurationError,
    LimitError,
    MediaError,
    SessionBusyError,
    StorageError,
)
from multimodal_kit.limits import MB
from multimodal_kit.messages import AssetInfo, Kind, Measures
from multimodal_kit.storage import Namespace, asset_sql
from multimodal_kit.storage.asset_sql import AssetRow, Content, SweptError
from multimodal_kit.storage.blobs import Blob, new_blob_name, off_loop
from multimodal_kit.storage.database import Connection
from multimodal_kit.storage.namespaces import advance, claim

if TYPE_CHECKING:
    from multimodal_kit.assets._backend import StorageBackend


LIBRARY_PREFIX = "asset_"
KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
_MAX_CHOSEN = 80  # leaves room for a suffix


def check_chosen(key: str, namespace: Namespace) -> None:
    if not KEY.fullmatch(key) or len(key) > _MAX_CHOSEN:
        raise AssetKeyError(
            f"{key[:100]!r} cannot be a key. Use up to {_MAX_CHOSEN} ASCII letters, digits, '_' "
            "and '-', such as 'edited_final'."
        )
    if namespace.name and key.startswith(LIBRARY_PREFIX):
        raise AssetKeyError(
            f"Keys that start with '{LIBRARY_PREFIX}' belong to a library. Choose another than "
            f"{key!r}, or add it to store.library(owner)."
        )
    if not namespace.name and not key.startswith(LIBRARY_PREFIX):
        raise AssetKeyError(f"A library's keys have a prefix: use '{LIBRARY_PREFIX}{key}'.")


def allocate(db: Connection, namespace: Namespace, chosen: str | None, tool: str | None) -> str:
    """A key that this space has never given out."""
    if chosen and not tool and asset_sql.is_taken(db, namespace, chosen):
        raise AssetKeyError(
            f"The key {chosen!r} is taken, and a key is never given out twice, even after its "
            "asset is deleted. Choose another, or leave it out."
        )
    candidates = _candidates(db, namespace, chosen, tool)
    return next(key for key in candidates if not asset_sql.is_taken(db, namespace, key))


def _candidates(
    db: Connection, namespace: Namespace, chosen: str | None, tool: str | None
) -> Iterator[str]:
    for attempt in count(1):
        if chosen:
            yield chosen if attempt == 1 else f"{chosen}_{attempt}"
        elif not namespace.name:
            yield f"{LIBRARY_PREFIX}{advance(db, namespace, 'uploads'):03}"
        elif tool:
            yield f"gen_v{advance(db, namespace, 'results')}_{tool}"
        else:
            yield f"user_upload_{advance(db, namespace, 'uploads'):03}"


def nearest(key: str, known: Iterable[str]) -> list[str]:
    from difflib import get_close_matches

    return get_close_matches(key[:100], known, n=5, cutoff=0)


_CHUNK = 4 * MB
_MAX_FILENAME = 255


class Ingested(NamedTuple):
    measures: Measures
    filename: str | None
    digest: str
    blob: Blob
    location: bytes | None = None


class Ingestion:
    """Writes one source to a new blob of this owner, or raises."""

    def __init__(self, backend: "StorageBackend", owner_id: str) -> None:
        self._backend, self._limits, self.name = backend, backend.limits, new_blob_name(owner_id)
        self._keep: Callable[[BinaryIO, int], tuple[Blob, str]] | None = None
        self._written = False
        self.pages: list[media.Page] = []
        """What inspecting the file had to read, if that is worth keeping."""

    async def run(self, item: Media, source: Any) -> Ingested:
        if isinstance(source, Reference):
            return await self._refer(item, source)
        if not isinstance(source, Url):
            return await self._in_thread(source, item.filename, item.mime_type)
        fetch = net.download(
            source.address, limits=self._limits, allow_private=source.allow_private
        )
        async with fetch as got:
            return await self._in_thread(
                got.file, item.filename or got.filename, item.mime_type or got.mime_type
            )

    async def _refer(self, item: Media, reference: Reference) -> Ingested:
        from multimodal_kit.assets import references
        from multimodal_kit.storage.filesystems import failing_as

        self._keep = references.tally
        async with references.fetched(reference, self._backend) as (file, filename, mime_type):
            with failing_as(MediaError, f"Cannot read {reference.location}"):
                found = await self._in_thread(
                    file, item.filename or filename, item.mime_type or mime_type
                )
        return found._replace(location=to_json(reference))

    async def _in_thread(
        self, source: Any, filename: str | None, mime_type: str | None
    ) -> Ingested:
        # A thread cannot be stopped, and the blob can be cleared away only after it has ended.
        return await uninterrupted(asyncio.to_thread(self._store, source, filename, mime_type))

    def _store(self, source: Any, filename: str | None, mime_type: str | None) -> Ingested:
        with ExitStack() as stack:
            file = self._open(source, stack)
            filename = _base_name(getattr(file, "name", None) if filename is None else filename)
            size = file.seek(0, os.SEEK_END)
            measures = media.inspect(
                file,
                filename=filename,
                mime_type=mime_type,
                limits=self._limits,
                on_pages=self.pages.extend,
            )
            blob, digest = (self._keep or self._put)(file, size)
            if file.seek(0, os.SEEK_END) != size:
                raise MediaError(
                    "The file grew while it was being read. Add it once it is complete."
                )
            return Ingested(measures, filename, digest, blob)

    def _put(self, file: BinaryIO, size: int) -> tuple[Blob, str]:
        self._written = True
        return self._backend.blobs.put(self.name, file, size)

    def _open(self, source: Any, stack: ExitStack) -> BinaryIO:
        """A seekable file. A caller's own is read from its start and left open."""
        if isinstance(source, str | os.PathLike):
            return stack.enter_context(_open_path(os.fspath(source)))
        if isinstance(source, bytes | bytearray | memoryview):
            return io.BytesIO(source)
        if is_picture(source):
            return io.BytesIO(media.encode_image(source))
        if not is_raw_media(source):
            raise TypeError(
                f"{type(source).__name__} is not media. Pass a Path, bytes, a binary file, "
                "a PIL image, Media or an Asset."
            )
        if isinstance(source, io.TextIOBase):
            raise TypeError("The file is open in text mode. Open it with 'rb'.")
        if not (hasattr(source, "seekable") and source.seekable()):
            from multimodal_kit._spool import spool

            stream, source = source, stack.enter_context(spool())
            # `inspect` refuses a copy that has passed the limit.
            while source.tell() <= self._limits.max_bytes and (chunk := stream.read(_CHUNK)):
                source.write(chunk)
        file: BinaryIO = source
        return file

    async def discard(self) -> None:
        if self._written:
            with suppress(StorageError):  # a blob that no row names is swept later
                blobs = self._backend.blobs
                await uninterrupted(off_loop(blobs, blobs.remove, self.name))


def _open_path(path: str) -> BinaryIO:
    if "://" in path[:16] or path.startswith("data:"):
        raise MediaError("That is a URL, not a local path. Use Media.from_url or Media.reference.")
    try:
        return open(os.path.expanduser(path), "rb")
    except OSError as error:
        raise MediaError(f"Cannot read {path[:300]!r}: {error.strerror}.") from error


def _base_name(name: object) -> str | None:
    """A name with no folders, which would tell a provider about the user's machine."""
    if not isinstance(name, str):
        return None
    base = name.replace("\\", "/").rpartition("/")[2]
    return base.encode(errors="replace").decode()[-_MAX_FILENAME:] or None


_REFUSALS = (AssetKeyError, LimitError, SessionBusyError, SweptError)


class Writer(Protocol):
    """The turn in which something is added."""

    holder: str
    has_own_media: bool
    """Whether it must erase anything when it ends."""


class _New(NamedTuple):
    """A file that is stored, and has no row yet."""

    ingestion: Ingestion
    found: Ingested
    info: AssetInfo
    this_turn_only: bool


class Adding:
    def __init__(
        self, backend: StorageBackend, namespace: Namespace, writer: Writer | None
    ) -> None:
        self._backend, self._namespace, self._writer = backend, namespace, writer
        self._ingestions: list[Ingestion] = []

    async def run(
        self, items: Sequence[Media], parents: Sequence[Asset], tool: str | None
    ) -> list[AssetRow]:
        if any(item.this_turn_only for item in items):
            if self._writer is None:
                raise ConfigurationError(
                    "Media with this_turn_only=True needs a turn. Pass it to the agent, or add it "
                    "to session.assets inside `async with session.turn():`."
                )
            self._writer.has_own_media = True
        try:
            new = [await self._ingest(item, parents, tool) for item in items]
        except BaseException:
            await uninterrupted(self._discard())
            raise
        return await uninterrupted(self._commit(new))

    async def _ingest(self, item: Media, parents: Sequence[Asset], tool: str | None) -> _New:
        self._ingestions.append(ingestion := Ingestion(self._backend, self._namespace.owner_id))
        if isinstance(origin := item.source, Asset):
            item = _described_like(item, origin)
            async with origin.open() as file:
                found = await ingestion.run(item, file)
        else:
            found = await ingestion.run(item, origin)
        return _New(ingestion, found, _describe(item, found, parents, tool), item.this_turn_only)

    async def _commit(self, new: Sequence[_New]) -> list[AssetRow]:
        try:
            added = await self._backend.db.write(self._insert_all, new)
        except _REFUSALS:  # after any other error, the rows may have committed
            await self._discard()
            raise
        for each, (_, content) in zip(new, added, strict=True):
            spare = each.found.blob.name
            if spare != content.blob.name and not await self._backend.mend(content, spare):
                await each.ingestion.discard()
            if each.ingestion.pages:
                await keep_pages(self._backend, content.id, each.ingestion.pages)
        return [row for row, _ in added]

    def _insert_all(self, db: Connection, new: Sequence[_New]) -> list[tuple[AssetRow, Content]]:
        holder = self._writer.holder if self._writer else None
        db.lock(self._namespace.owner_id)
        claim(db, self._namespace, holder)
        added = [self._insert(db, each, holder) for each in new]
        asset_sql.check_quota(db, self._namespace.owner_id, self._backend.limits)
        return added

    def _insert(self, db: Connection, new: _New, holder: str | None) -> tuple[AssetRow, Content]:
        found, expiry = new.found, new.info.expires_at
        key = allocate(db, self._namespace, new.info.key, new.info.tool)
        content = asset_sql.adopt_content(
            db, self._namespace.owner_id, found.blob, found.digest, found.location
        )
        stored = new.info.model_copy(update={"key": key}).model_dump_json(exclude_none=True)
        row = AssetRow(content.id, stored.encode(), found.location)
        turn = holder if new.this_turn_only else None
        asset_sql.insert(
            db, self._namespace, key, row, expiry.timestamp() if expiry else None, turn
        )
        return row, content

    async def _discard(self) -> None:
        await gather_or_cancel(ingestion.discard() for ingestion in self._ingestions)


def _described_like(item: Media, asset: Asset) -> Media:
    return replace(
        item,
        filename=item.filename or asset.filename or "",
        description=item.description or asset.description,
        mime_type=asset.mime_type,
        metadata=item.metadata or asset.metadata,
    )


def _describe(
    item: Media, found: Ingested, parents: Sequence[Asset], tool: str | None
) -> AssetInfo:
    """The asset's description; its key is empty unless one was chosen."""
    now, life = datetime.now(UTC), item.expires_in
    if isinstance(life, int | float):
        life = timedelta(seconds=life)
    return AssetInfo(
        **found.measures.__dict__,
        key=item.key or "",
        size=found.blob.size,
        digest=found.digest,
        created_at=now,
        expires_at=None if life is None else now + life,
        filename=found.filename,
        description=item.description,
        tool=tool,
        parents=tuple(dict.fromkeys(parent.key for parent in parents)),
        replaces=_replaced(item, found.measures.kind, parents),
        metadata=to_jsonable_python(dict(item.metadata)),
    )


def _replaced(item: Media, kind: Kind, parents: Sequence[Asset]) -> tuple[str, ...]:
    chosen = item.replaces
    if chosen is True:
        first = next((parent for parent in parents if parent.kind == kind), None)
        return (first.key,) if first and first.info.tool else ()
    named = [chosen] if isinstance(chosen, str | Asset) else chosen or ()
    return tuple(old if isinstance(old, str) else old.key for old in named)
