"""Reading all of a store, to find what is damaged."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from multimodal_kit.assets import Vault
from multimodal_kit.assets.registry import registry_in
from multimodal_kit.context.entries import load_entry
from multimodal_kit.errors import AssetNotFoundError, DamagedMediaError, StorageError
from multimodal_kit.limits import MB
from multimodal_kit.messages import AssetInfo
from multimodal_kit.storage import Database, Space, asset_rows, copying, derived_rows, log_rows
from multimodal_kit.storage.blobs import Blob
from multimodal_kit.storage.cache import Cache
from multimodal_kit.storage.database import Connection

_REMEMBERED = 100_000  # files, so that one with several keys is read once
_UNREADABLE = "Its {} has been changed, and cannot be read. Restore it from a backup."


@dataclass(frozen=True)
class Problem:
    user: str
    session_id: str | None
    """`None` for a library."""
    key: str | None
    cause: str


async def check(vault: Vault) -> list[Problem]:
    problems, sound = [], Cache[Hashable, bool](_REMEMBERED)
    async for _, _, user, name, *_ in _rows(vault.db, "spaces"):
        space, problem = Space(user, name), partial(Problem, user, name or None)
        if not await vault.db.read(_is_readable, _read_log, space):
            problems.append(problem(None, _UNREADABLE.format("history")))
        if not await vault.db.read(_is_readable, _read_assets, space):
            problems.append(problem(None, _UNREADABLE.format("list of assets")))
            continue
        for asset in await registry_in(vault, space).list():
            try:
                if not sound.get(file := (user, asset.digest, asset.location)):
                    sound.put(file, await asset.process(_read_through))
            except DamagedMediaError as error:
                problems.append(problem(asset.key, str(error)))
            except AssetNotFoundError:
                pass  # deleted meanwhile
    async for source, _, *columns, _ in _rows(vault.db, "derived"):
        blob = Blob(*columns)
        if blob.name and not await asyncio.to_thread(vault.is_intact, blob):
            await vault.db.write(derived_rows.drop, source, blob)
    return problems


async def _rows(db: Database, table: str) -> AsyncIterator[Sequence[Any]]:
    last = None
    while rows := await db.read(copying.rows_after, table, last):
        for last in rows:
            yield last


def _is_readable(db: Connection, read: Callable[[Connection, Space], None], space: Space) -> bool:
    """Inside the transaction, where an outage is not yet a `StorageError`."""
    try:
        read(db, space)
    except (StorageError, ValueError):
        return False
    return True


def _read_log(db: Connection, space: Space) -> None:
    for data in log_rows.read_tail(db, space, log_rows.Position()).entries:
        load_entry(data)


def _read_assets(db: Connection, space: Space) -> None:
    for row in asset_rows.list_live(db, space):
        AssetInfo.model_validate_json(row.info)


def _read_through(file: BinaryIO) -> bool:
    while file.read(MB):
        pass
    return True
