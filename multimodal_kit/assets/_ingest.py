"""How files get into a registry: checked, unpacked, stored and given keys, all of them or none.

Each file is first inspected and written to a blob of its own. That is slow and holds no lock, so
several files go through it at once. Then one short transaction gives all the files their keys and
rows. If anything fails before it commits, the blobs are removed again.
"""

import asyncio
import io
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

from pydantic_core import to_json, to_jsonable_python

from multimodal_kit import media, net
from multimodal_kit._tasks import gather_or_cancel, uninterrupted
from multimodal_kit.assets import references
from multimodal_kit.assets._backend import StorageBackend
from multimodal_kit.assets.asset import Asset
from multimodal_kit.assets.keys import allocate
from multimodal_kit.assets.pages import keep_pages
from multimodal_kit.assets.references import Reference
from multimodal_kit.assets.source import Media, Url, is_picture, is_raw_media
from multimodal_kit.errors import (
    AssetKeyError,
    ConfigurationError,
    LimitError,
    MediaError,
    SessionBusyError,
    StorageError,
)
from multimodal_kit.limits import MB, Limits
from multimodal_kit.messages import AssetInfo, Kind, Measures
from multimodal_kit.storage import Namespace, asset_sql
from multimodal_kit.storage.asset_sql import AssetRow, Content, SweptError
from multimodal_kit.storage.blobs import Blob, new_blob_name, off_loop
from multimodal_kit.storage.filesystems import failing_as
from multimodal_kit.storage.namespaces import claim
from multimodal_kit.storage.sql import Connection

T = TypeVar("T")

_CHUNK = 4 * MB
_FILES_AT_ONCE = 4
_MAX_FILENAME = 255
_ZIP, _UNKNOWN = "application/zip", "application/octet-stream"


class Ingested(NamedTuple):
    measures: Measures
    filename: str | None
    digest: str
    blob: Blob
    location: bytes | None = None


class Ingestion:
    """Checks one file and writes it to a new blob of its owner, or raises."""

    def __init__(self, backend: StorageBackend, owner_id: str, *, as_file: bool = False) -> None:
        """With `as_file` it is stored without being inspected, for tools alone to use."""
        self._backend, self._limits, self.name = backend, backend.limits, new_blob_name(owner_id)
        self._as_file, self.is_archive = as_file, False
        self._keep: Callable[[BinaryIO, int], tuple[Blob, str]] | None = None
        self._owner_id, self._written = owner_id, False
        self.pages: list[media.Page] = []
        """The pages that inspecting the file had to read, which are kept to save reading it again."""
        self.members: list[media.Member] = []
        """The files inside it, if it is a mail or an archive."""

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
        self._keep = references.checksums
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
        return await media.run_in_thread(
            lambda: self._store(source, filename, mime_type),
            user=self._owner_id,
            limits=self._limits,
            wait_on_cancel=True,
        )

    def _store(self, source: Any, filename: str | None, mime_type: str | None) -> Ingested:
        with ExitStack() as stack:
            file = self._open(source, stack)
            filename = _base_name(getattr(file, "name", None) if filename is None else filename)
            size = file.seek(0, os.SEEK_END)
            measures = self._inspect(file, filename, mime_type)
            blob, digest = (self._keep or self._put)(file, size)
            if file.seek(0, os.SEEK_END) != size:
                raise MediaError(
                    "The file grew while it was being read. Add it once it is complete."
                )
            return Ingested(measures, filename, digest, blob)

    def _inspect(self, file: BinaryIO, filename: str | None, mime_type: str | None) -> Measures:
        limits = self._limits
        file.seek(0)
        self.is_archive = file.read(4) == b"PK\3\4" and (filename or ".zip").lower().endswith(
            ".zip"
        )
        if self._as_file:
            media.check_limit(file.seek(0, os.SEEK_END), "bytes", limits, "max_bytes")
            file.seek(0)
            return Measures(kind="file", mime_type=_ZIP if self.is_archive else _UNKNOWN)
        measures = media.inspect(
            file, filename=filename, mime_type=mime_type, limits=limits, on_pages=self.pages.extend
        )
        if self.pages and self.pages[0].attachments:
            self.members = media.container_members(file, measures.mime_type, limits)
            file.seek(0)
        return measures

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
    """The id under which the turn holds its session's lease."""
    has_own_media: bool
    """Whether it must erase anything when it ends."""
    unattached: set[str]
    """Keys of uploads that wait for their message. They are erased if the turn ends without it."""


class _Stored(NamedTuple):
    """A file that has a blob, and no key or row yet."""

    ingestion: Ingestion
    found: Ingested
    info: AssetInfo
    alias: str | None
    members: "Sequence[_Stored]" = ()

    def with_members(self) -> "list[_Stored]":
        """Itself, and then all that came out of it at any depth."""
        return [self, *(each for member in self.members for each in member.with_members())]


class _Upload:
    """One item, and what has come out of it at any depth if it is a mail or an archive."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._files, self._bytes = limits, 0, 0
        self.ingestions: list[Ingestion] = []

    def spend(self, members: "Sequence[media.Member]", depth: int) -> None:
        self._files += len(members)
        self._bytes += sum(len(member.data) for member in members)
        media.check_limit(depth, "levels of nested mails or archives", self._limits, "max_nesting")
        media.check_limit(self._files, "files inside it", self._limits, "max_members")
        media.check_limit(self._bytes, "bytes when unpacked", self._limits, "max_decoded_bytes")


class Addition:
    """One call of `AssetRegistry.add_all`."""

    def __init__(
        self,
        backend: StorageBackend,
        namespace: Namespace,
        writer: Writer | None,
        for_message: bool,
    ) -> None:
        self._for_message = for_message
        self._backend, self._namespace, self._writer = backend, namespace, writer
        self._uploads: list[_Upload] = []

    async def run(
        self, items: Sequence[Media], parents: Sequence[Asset], tool: str | None
    ) -> list[AssetRow]:
        """A row for each item. The members of a mail or an archive are added too."""
        if any(map(_lasts_one_turn, items)):
            if self._writer is None:
                raise ConfigurationError(
                    "Media with this_turn_only=True, or a copy of it, needs a turn. Pass it to the "
                    "agent, or add it to session.assets inside `async with session.turn():`."
                )
            self._writer.has_own_media = True
        # The application's open files may share one handle, as the members of a tar file do.
        at_once = 1 if sum(map(_is_open, items)) > 1 else _FILES_AT_ONCE
        try:
            stored = await _each(lambda it: self._store_item(it, parents, tool), items, at_once)
        except BaseException:
            await uninterrupted(_discard(*self._uploads))
            raise
        return await uninterrupted(self._commit(stored))

    async def _store_item(self, item: Media, parents: Sequence[Asset], tool: str | None) -> _Stored:
        self._uploads.append(upload := _Upload(self._backend.limits))
        try:
            return await self._unpack(upload, await self._store(upload, item, parents, tool), 1)
        except MediaError:
            # An archive that is locked or too large is still of use to tools. That will do for one
            # that is only to be named, and for a tool's result, which may have been paid for.
            if not ((tool or item.label_only) and upload.ingestions[0].is_archive):
                raise
        await _discard(upload)
        return await self._store(upload, item, parents, tool, as_file=True)

    async def _store(
        self,
        upload: _Upload,
        item: Media,
        parents: Sequence[Asset],
        tool: str | None,
        *,
        as_file: bool = False,
    ) -> _Stored:
        ingestion = Ingestion(self._backend, self._namespace.owner_id, as_file=as_file)
        upload.ingestions.append(ingestion)
        if isinstance(origin := item.source, Asset):
            item = _described_like(item, origin)
            async with origin.open() as file:
                found = await ingestion.run(item, file)
        else:
            found = await ingestion.run(item, origin)
        return _Stored(ingestion, found, _describe(item, found, parents, tool), item.alias)

    async def _unpack(self, upload: _Upload, container: _Stored, depth: int) -> _Stored:
        files, container.ingestion.members = container.ingestion.members, []
        if not files:
            return container
        upload.spend(files, depth)

        async def store(file: "media.Member") -> _Stored:
            name, data, mime_type = file
            path = name if "/" in name else None  # which tells files of one name apart
            item = Media(data, filename=name, mime_type=mime_type, description=path)
            try:
                member = await self._store(upload, item, (), container.info.tool)
            except MediaError as error:
                if isinstance(error, LimitError):
                    raise
                unread = replace(item, description=f"It was not read. {error}")
                member = await self._store(upload, unread, (), container.info.tool, as_file=True)
            life = container.info.model_dump(include={"expires_at", "this_turn_only"})
            member = member._replace(info=member.info.model_copy(update=life))
            return await self._unpack(upload, member, depth + 1)

        return container._replace(members=await _each(store, files, _FILES_AT_ONCE))

    async def _commit(self, stored: Sequence[_Stored]) -> list[AssetRow]:
        try:
            added = await self._backend.db.write(self._insert_all, stored)
        except _REFUSALS:  # after any other error, the rows may have committed
            await _discard(*self._uploads)
            raise
        for each in (each for item in stored for each in item.with_members()):
            spare, content = each.found.blob.name, added[each.ingestion][1]
            if spare != content.blob.name and not await self._backend.mend(content, spare):
                await each.ingestion.discard()  # equal bytes were stored already
            if each.ingestion.pages:
                await keep_pages(
                    self._backend, content.id, each.info.mime_type, each.ingestion.pages
                )
        return [added[item.ingestion][0] for item in stored]

    def _insert_all(
        self, db: Connection, stored: Sequence[_Stored]
    ) -> dict[Ingestion, tuple[AssetRow, Content]]:
        holder = self._writer.holder if self._writer else None
        db.lock(self._namespace.owner_id)
        claim(db, self._namespace, holder)
        added = {}
        for item in stored:
            for each, info in self._with_keys(db, item):
                added[each.ingestion] = self._insert(db, each, info, holder)
                if each.alias:
                    asset_sql.set_alias(db, self._namespace, each.alias, info.key)
        asset_sql.check_quota(db, self._namespace.owner_id, self._backend.limits)
        return added

    def _with_keys(self, db: Connection, item: _Stored) -> Iterator[tuple[_Stored, AssetInfo]]:
        """A container and its members name each other, so all get keys before any gets a row."""
        files, keys = item.with_members(), dict[Ingestion, str]()
        for each in files:
            while (
                key := allocate(db, self._namespace, each.info.key, each.info.tool)
            ) in keys.values():
                pass  # the application chose, for the container, a key that was next in line
            keys[each.ingestion] = key
        parents = {m.ingestion: (keys[each.ingestion],) for each in files for m in each.members}
        for each in files:
            links = {
                "key": keys[each.ingestion],
                "parents": parents.get(each.ingestion, each.info.parents),
                "members": tuple(keys[member.ingestion] for member in each.with_members()[1:]),
            }
            yield each, each.info.model_copy(update=links)

    def _insert(
        self, db: Connection, file: _Stored, info: AssetInfo, holder: str | None
    ) -> tuple[AssetRow, Content]:
        found, expiry = file.found, info.expires_at.timestamp() if info.expires_at else None
        content = asset_sql.adopt_content(
            db, self._namespace.owner_id, found.blob, found.digest, found.location
        )
        row = AssetRow(content.id, info.model_dump_json(exclude_none=True).encode(), found.location)
        turn = holder if info.this_turn_only or self._for_message else None
        if self._writer and self._for_message and not info.this_turn_only:
            self._writer.unattached.add(info.key)
        asset_sql.insert(db, self._namespace, info.key, row, expiry, turn)
        return row, content


async def _each(
    store: Callable[[T], Awaitable[_Stored]], files: Sequence[T], at_once: int
) -> list[_Stored]:
    """Store several files at a time. The results are in the files' order."""
    if len(files) == 1:
        return [await store(files[0])]
    places = asyncio.Semaphore(at_once)

    async def in_turn(file: T) -> _Stored:
        async with places:
            return await store(file)

    return await gather_or_cancel(map(in_turn, files))


async def _discard(*uploads: _Upload) -> None:
    await gather_or_cancel(each.discard() for upload in uploads for each in upload.ingestions)


def _is_open(item: Media) -> bool:
    """Whether it is the application's own file object, or an image that may still read from one."""
    return not isinstance(item.source, str | os.PathLike | bytes | Url | Reference | Asset)


def _lasts_one_turn(item: Media) -> bool:
    source = item.source
    return item.this_turn_only or (isinstance(source, Asset) and source.info.this_turn_only)


def _described_like(item: Media, asset: Asset) -> Media:
    """The options for a copy of an asset: the asset's own, except where `item` sets others."""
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
    """The asset's description; its key is empty unless one was chosen.

    A copy of an asset never outlives it.
    """
    now, life = datetime.now(UTC), item.expires_in
    if isinstance(life, int | float):
        life = timedelta(seconds=life)
    inherited = item.source.info.expires_at if isinstance(item.source, Asset) else None
    return AssetInfo(
        **found.measures.__dict__,
        key=item.key or "",
        size=found.blob.size,
        digest=found.digest,
        created_at=now,
        expires_at=min(
            filter(None, [inherited, None if life is None else now + life]), default=None
        ),
        this_turn_only=_lasts_one_turn(item),
        filename=found.filename,
        description=item.description,
        tool=tool,
        parents=tuple(dict.fromkeys(parent.key for parent in parents)),
        replaces=_replaced(item, found.measures.kind, parents),
        metadata=to_jsonable_python(dict(item.metadata)),
    )


def _replaced(item: Media, kind: Kind, parents: Sequence[Asset]) -> tuple[str, ...]:
    """The keys whose place in the media window a tool's result takes."""
    chosen = item.replaces
    if chosen is True:
        first = next((parent for parent in parents if parent.kind == kind), None)
        return (first.key,) if first and first.info.tool else ()
    named = [chosen] if isinstance(chosen, str | Asset) else chosen or ()
    return tuple(old if isinstance(old, str) else old.key for old in named)
