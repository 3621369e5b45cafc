"""SQLite, in a file or in memory."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate

from multimodal_kit._tasks import uninterrupted
from multimodal_kit.errors import StorageError
from multimodal_kit.storage.database import Connection, P, T
from multimodal_kit.storage.schema import ensure_schema

_BUSY_SECONDS = 60


class Sqlite:
    """One connection. In memory there is no I/O to wait for, so work runs in the caller's thread."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._worker = None
        if path:
            from concurrent.futures import ThreadPoolExecutor

            self._worker = ThreadPoolExecutor(1, "multimodal-kit-sqlite")

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(lambda: self._transact("BEGIN", work, args, kwargs))

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(lambda: self._transact("BEGIN IMMEDIATE", work, args, kwargs))

    async def aclose(self) -> None:
        await self._run(self._close)

    async def _run(self, job: Callable[[], T]) -> T:
        if self._worker is None:
            return job()
        return await uninterrupted(asyncio.wrap_future(self._worker.submit(job)))

    def _transact(self, begin: str, work: Callable[..., T], args: Any, kwargs: Any) -> T:
        try:
            with self._lock, self._connection or self._open() as db:
                db.execute(begin)
                return work(db, *args, **kwargs)
        except (sqlite3.Error, OSError) as error:
            raise StorageError(
                f"The database {self._path or 'in memory'} failed: {error}"
            ) from error

    def _open(self) -> sqlite3.Connection:
        if self._path:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
        db = sqlite3.connect(
            self._path or ":memory:", _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA secure_delete = ON")
            with db:
                db.execute("BEGIN IMMEDIATE")
                ensure_schema(db)
        except BaseException:
            db.close()
            raise
        self._connection = db
        return db

    def _close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def __del__(self) -> None:
        self._close()
