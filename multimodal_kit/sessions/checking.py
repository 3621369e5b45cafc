"""Reading all of a store, to find what is damaged."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from multimodal_kit.assets import Vault
from multimodal_kit.assets.registry import registry_in
from multimodal_kit.context.entries import load_entry
from multimodal_kit.errors import AssetNotFoundError, DamagedMediaError, StorageError
from multimodal_kit.limits import MB
from multimodal_kit.storage import Database, Space, copying, derived_rows, log_rows
from multimodal_kit.storage.blobs import Blob
from multimodal_kit.storage.cache import Cache
from multimodal_kit.storage.database import Connection

_REMEMBERED = 100_000  # files, so that one with several keys is read once


@dataclass(frozen=True)
class Problem:
    user: str
    session_id: str | None
    """`None` for a library."""
    key: str | None
    cause: str


async def check(vault: Vault) -> list[Problem]:
    problems, sound = [], Cache[str, bool](_REMEMBERED)
    async for _, _, user, name, *_ in _rows(vault.db, "spaces"):
        space, problem = Space(user, name), partial(Problem, user, name or None)
        if cause := await vault.db.read(_log_problem, space):
            problems.append(problem(None, cause))
        for asset in await registry_in(vault, space).list():
            try:
                if not sound.get(asset._content):
                    sound.put(asset._content, await asset.process(_read_through))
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


def _log_problem(db: Connection, space: Space) -> str | None:
    try:
        for data in log_rows.read_tail(db, space, log_rows.Position()).entries:
            load_entry(data)
    except (StorageError, ValueError):
        return "Its history has been changed, and cannot be read. Restore it from a backup."
    return None


def _read_through(file: BinaryIO) -> bool:
    while file.read(MB):
        pass
    return True
