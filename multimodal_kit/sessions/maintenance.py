"""The upkeep of a store: listing, checking, exporting, sweeping and copying it.

Everything here reads in batches or in a thread, so it can run beside turns.
"""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, Unpack
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from pydantic_core import from_json, to_json

from multimodal_kit._tasks import in_daemon_thread, uninterrupted
from multimodal_kit._value import new_id
from multimodal_kit.assets import Asset, AssetRegistry, StorageBackend, file_name
from multimodal_kit.assets.registry import registry_in
from multimodal_kit.context.entries import load_entry
from multimodal_kit.errors import (
    AssetNotFoundError,
    ConfigurationError,
    DamagedMediaError,
    StorageError,
)
from multimodal_kit.limits import MB
from multimodal_kit.messages import AssetInfo
from multimodal_kit.protocols import FileHost, ProviderFile
from multimodal_kit.sessions._branching import rewound_messages
from multimodal_kit.sessions._expiry import Swept, sweep
from multimodal_kit.sessions._shared import SharedStore, helper_sessions
from multimodal_kit.sessions.listing import Page, SessionSummary, session_page
from multimodal_kit.sessions.session import Session
from multimodal_kit.storage import Database, Namespace, asset_sql, copying, trace_sql
from multimodal_kit.storage.blobs import Blob, off_loop
from multimodal_kit.storage.cache import Cache
from multimodal_kit.storage.filesystems import create_private, failing_as
from multimodal_kit.storage.namespaces import checked_name, helpers_of, owner_id
from multimodal_kit.storage.schema import REWRITE_DUE, note_stale
from multimodal_kit.storage.sql import Connection
from multimodal_kit.storage.trace_sql import Filters
from multimodal_kit.tracing.spans import load_trace

_REMEMBERED = 100_000  # files, so that one with several keys is read once
_UNREADABLE = "Its {} has been changed, and cannot be read. Restore it from a backup."
_DAMAGE = (StorageError, ValueError, LookupError, TypeError)
_ALL = 2**62


@dataclass(frozen=True)
class Problem:
    """Something that `check()` found damaged."""

    user: str
    session_id: str | None
    """`None` for a library."""
    key: str | None
    cause: str


@dataclass(frozen=True)
class Holdings:
    """The originals that are kept for one user, as quotas count them."""

    files: int
    bytes: int


@dataclass(frozen=True)
class Copied:
    rows: int
    damaged: int
    """Files whose bytes were missing or had changed. `check()` names them, in either store."""


class Maintenance:
    """The upkeep of one store. Get it as `store.maintenance`."""

    def __init__(self, store: SharedStore) -> None:
        self._store, self._backend = store, store.backend

    async def sessions(
        self, *, limit: int = 50, **filters: Unpack[Filters]
    ) -> Page[SessionSummary]:
        """A page of sessions, the last to be used first."""
        return await session_page(self._backend.db, filters, limit)

    async def holdings(self, user: str) -> Holdings:
        owner = owner_id(checked_name(user, "user id"))
        return Holdings(*await self._backend.db.read(asset_sql.held_by, owner))

    async def export(
        self, path: str | os.PathLike[str], *, user: str, session: str | None = None
    ) -> None:
        """Write a ZIP archive of a user's sessions and library, or of one session. It is not encrypted."""
        store = self._store
        owners = dict.fromkeys([checked_name(user, "user id"), helpers_of(user)])
        held = [
            Namespace(owner, name)
            for owner in owners
            for name in await self._backend.db.read(trace_sql.names_of, owner_id(owner))
            if session is None or (session and (owner, name) == (user, session))
        ]
        if not held:
            wanted = "nothing" if session is None else f"no session {session!r}"
            raise ConfigurationError(f"The store holds {wanted} of the user {user!r}.")
        if session:
            held += await helper_sessions(self._backend, held[0])
        sessions = (Session(store, namespace, None) for namespace in held if namespace.name)
        library = store.library(user) if session is None else None
        await _export(Path(path), user, sessions, library)

    async def check(self) -> list[Problem]:
        """Read every history and every file. Damaged renditions are dropped, to be made again."""
        return await _check_store(self._backend)

    async def sweep(self, *, grace: float = 3600) -> Swept:
        """Erase all that has expired or is past retention, and blobs that no row names.

        Blobs younger than `grace` seconds are spared. A writer slower than that gets an error, and
        never a key without its bytes.
        """
        return await sweep(self._backend, grace)

    async def copy_to(self, target: SharedStore) -> Copied:
        """Copy this store, as it is now, into an empty one of any kind, with or without a key."""
        ours, theirs = self._backend, target.backend
        job = in_daemon_thread(
            partial(copying.copy_store, (ours.db, ours.blobs), (theirs.db, theirs.blobs))
        )
        rows, damaged = await uninterrupted(job)
        return Copied(rows, len(damaged))

    async def rotate_key(self, new_key: bytes | str) -> None:
        """From now on only `new_key` opens the store, and new data goes under a new data key."""
        from multimodal_kit.storage.encryption import checked_keys

        db, (key,) = self._backend.db, checked_keys(new_key)

        def rotate() -> None:
            if (keyring := db.identity().keyring) is None:
                raise ConfigurationError(
                    "This store is not encrypted. Use copy_to(...) to make an encrypted one."
                )

            def wrap_anew(connection: Connection) -> None:
                keyring.rotate(connection, key)
                note_stale(connection, REWRITE_DUE)  # of the keyring as the old key wrapped it

            keyring.keys.append(key)
            db.transact_unsealed(wrap_anew, True)
            db.transact_unsealed(keyring.reload, False)

        await db.run(rotate)
        await db.scrub(thorough=True)

    async def remove_uploads(self, *adapters: FileHost) -> list[ProviderFile]:
        """Remove erased assets' copies from these adapters' accounts. Returns those still left."""
        return await self._backend.provider_files.remove_pending(*adapters)


# Checking.


async def _check_store(backend: StorageBackend) -> list[Problem]:
    problems, intact = [], Cache[Hashable, bool](_REMEMBERED)
    async for row in _rows(backend.db, "spaces"):
        user, name = row.owner_name, row.name
        namespace, problem = Namespace(user, name), partial(Problem, user, name or None)
        damaged = await backend.db.read(_unreadable_parts, namespace)
        problems += [problem(None, _UNREADABLE.format(part)) for part in damaged]
        if "list of assets" in damaged:
            continue
        for asset in await registry_in(backend, namespace).list(rewound=True):
            try:
                if not intact.get(file := (user, asset.digest, asset.location)):
                    intact.put(file, await asset.process(_read_through))
            except DamagedMediaError as error:
                problems.append(problem(asset.key, str(error)))
            except AssetNotFoundError:
                pass  # deleted meanwhile
    async for row in _rows(backend.db, "derived"):
        blob = Blob(row.blob, row.size, row.sums)
        if blob.name and not await off_loop(backend.blobs, backend.is_intact, blob):
            await backend.db.write(asset_sql.drop_derived, row.source, blob)
    return problems


async def _rows(db: Database, table: str) -> AsyncIterator[Any]:
    last = None
    while rows := await db.read(copying.rows_after, table, last):
        for last in rows:
            yield last


def _unreadable_parts(db: Connection, namespace: Namespace) -> list[str]:
    """This runs inside the transaction, where an outage is still the driver's own error and so is
    not mistaken for damage.
    """
    parts: dict[str, tuple[str, Callable[[bytes], object]]] = {
        "history": ("data FROM entries WHERE space = ?", load_entry),
        "list of assets": (
            "info FROM assets WHERE space = ? AND content IS NOT NULL",
            AssetInfo.model_validate_json,
        ),
        "record of a turn": ("data FROM traces WHERE space = ?", load_trace),
        "metadata": ("metadata FROM spaces WHERE id = ? AND metadata IS NOT NULL", from_json),
    }
    damaged = []
    for part, (rows, load) in parts.items():
        try:
            for (data,) in db.execute(f"SELECT {rows}", (namespace.id,)).fetchall():
                load(data)
        except _DAMAGE:
            damaged.append(part)
    return damaged


def _read_through(file: BinaryIO) -> bool:
    while file.read(MB):
        pass
    return True


# Exporting.


async def _export(
    path: Path, user: str, sessions: Iterable[Session], library: AssetRegistry | None
) -> None:
    """Write the archive under another name, and rename it once it is whole.

    Its folders are numbered, because a session's id need not be a safe path.
    """
    unfinished = path.with_name(f".{new_id()}.part")
    folders: dict[str, str] = {}
    with failing_as(StorageError, f"Cannot write {path}"):
        try:
            with create_private(unfinished) as file, ZipFile(file, "w") as archive:
                for number, session in enumerate(sessions, 1):
                    folder = folders[session.id] = f"sessions/{number}"
                    await _write_json(
                        archive, f"{folder}/session.json", await _session_json(session)
                    )
                    await _write_assets(archive, folder, session.assets)
                if library:
                    await _write_assets(archive, "library", library)
                await _write_json(archive, "index.json", {"user": user, "sessions": folders})
                await uninterrupted(asyncio.to_thread(archive.close))  # it lists every member
            await asyncio.to_thread(unfinished.replace, path)
        finally:
            unfinished.unlink(missing_ok=True)


async def _session_json(session: Session) -> dict[str, Any]:
    messages = await session.messages()
    traces = await session.store.backend.db.read(
        trace_sql.whole_traces, session.namespace.id, {}, _ALL
    )
    summary = (await session.history()).summary
    info = await session.info()
    return {
        "id": session.id,
        **{name: getattr(info, name, None) for name in ("title", "metadata", "forked_from")},
        "messages": messages,
        "rewound_messages": await rewound_messages(session.store.logs.of(session.namespace)),
        "summary": summary and summary.text,
        "usage": await session.usage(),
        "traces": (_exported_trace(row[-1]) for row in reversed(traces)),
    }


def _exported_trace(data: bytes) -> dict[str, Any]:
    try:
        return trace_sql.exported(data)
    except _DAMAGE:
        return {"problem": _UNREADABLE.format("record")}


async def _write_assets(archive: ZipFile, folder: str, registry: AssetRegistry) -> None:
    described = [
        await _write_asset(archive, folder, asset) for asset in await registry.list(rewound=True)
    ]
    await _write_json(archive, f"{folder}/assets.json", described)
    if aliases := await registry.aliases():
        await _write_json(archive, f"{folder}/aliases.json", aliases)


async def _write_asset(archive: ZipFile, folder: str, asset: Asset) -> dict[str, Any]:
    name, home = f"{folder}/media/{file_name(asset)}", asset.registry

    def copy(file: BinaryIO) -> None:
        with _member(archive, name, ZIP_STORED) as target:
            shutil.copyfileobj(file, target, MB)

    derived = await home.backend.db.read(asset_sql.derived_of_asset, home.namespace.id, asset.key)
    texts = {}
    for reading, data in derived:
        with suppress(*_DAMAGE):  # it can be made again from the file
            if text := from_json(data)["text"]:
                texts[reading] = text
    record = {**asset.info.model_dump(mode="json", exclude_none=True), "derived_text": texts}
    try:
        await uninterrupted(asset.process(copy))
    except (DamagedMediaError, AssetNotFoundError) as error:  # the rest is still the user's due
        return record | {"problem": str(error)}
    return record | {"file": name}


async def _write_json(archive: ZipFile, name: str, value: object) -> None:
    def write() -> None:
        with _member(archive, name, ZIP_DEFLATED) as target:
            target.writelines(_json_pieces(value, b"\n"))

    await uninterrupted(asyncio.to_thread(write))


def _member(archive: ZipFile, name: str, compression: int) -> IO[bytes]:
    info = ZipInfo(name, time.localtime()[:6])
    info.compress_type = compression
    return archive.open(info, "w", force_zip64=True)


def _json_pieces(value: object, line: bytes) -> Iterator[bytes]:
    """JSON in pieces, a list item by item.

    One call for a long session would keep the GIL from the event loop.
    """
    inner = line + b"  "
    if isinstance(value, dict):
        yield b"{"
        for number, (name, item) in enumerate(value.items()):
            yield b"," * bool(number) + inner + to_json(name) + b": "
            yield from _json_pieces(item, inner)
        yield line + b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        for number, item in enumerate(value):
            yield b"," * bool(number) + inner + _json(item, inner)
        yield line + b"]"
    else:
        yield _json(value, line)


def _json(value: object, line: bytes) -> bytes:
    return to_json(value, indent=2, exclude_none=True).replace(b"\n", line)
