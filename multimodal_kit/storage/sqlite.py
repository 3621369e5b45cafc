"""SQLite, in a file or in memory.

Each store uses one connection behind a lock, since SQLite allows one writer at a time anyway. A
file is in write-ahead mode, so that other processes can read while one writes, and overwrites what
it deletes, so that erased data does not linger on the disk.
"""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Concatenate

from multimodal_kit._tasks import fork_safe_lock
from multimodal_kit.errors import StorageError
from multimodal_kit.limits import MB, Limits
from multimodal_kit.storage.database import Database, P, T
from multimodal_kit.storage.schema import REWRITE_DUE, STALE, TABLES, Identity, note_stale
from multimodal_kit.storage.sql import Connection, one
from multimodal_kit.storage.work_queue import WorkQueue, check_abandoned, made_progress

_copying = fork_safe_lock()
_STEPS_FOR_PROGRESS = 100_000  # of SQLite's virtual machine
_CHECKPOINT_WAIT, _CHECKPOINT_PAUSE = 0.025, 0.075  # seconds
_left_open: list[object] = []
"""Connections that were in use at a fork. Closing one in the child could undo the parent's work."""


class _SqliteConnection(sqlite3.Connection):
    """SQLite needs no owner locks, since it has one writer, and the machine's clock is the shared one."""

    now = staticmethod(time.time)

    def lock(self, owner_id: str) -> None:
        pass

    def allow_pauses(self) -> None:
        pass

    def note_erasure(self, owner_id: str, of_all: bool) -> None:
        pass


class _FileConnection(_SqliteConnection):
    def note_erasure(self, owner_id: str, of_all: bool) -> None:
        """An owner with no rows may still have stale copies of some, if a session was erased since
        the file was last rewritten. The note of that has too few digits to say whose it was.
        """
        note = f"{STALE} {owner_id[:3]}"
        if not of_all:
            note_stale(self, note)
        elif one(self, "SELECT 1 FROM settings WHERE name IN (?, ?)", note, f"{STALE} any"):
            note_stale(self, REWRITE_DUE)


def _connect(path: Path | str, wait: float = 0) -> _SqliteConnection:
    kind = _FileConnection if isinstance(path, Path) else _SqliteConnection
    return sqlite3.connect(
        path, timeout=wait, isolation_level=None, check_same_thread=False, factory=kind
    )


class _Sqlite(Database):
    _name, _wait = "in memory", Limits.storage_wait

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._lock, self._held_for_fork = threading.Lock(), False
        self._connection: _SqliteConnection | None = None
        super().__init__(keys)

    def transact_unsealed(self, work: Callable[[Connection], T], writes: bool) -> T:
        try:
            with self._lock, self._connection or self._connected() as db:
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                check_abandoned()  # it may have waited long for the lock
                return work(db)
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error

    def _connected(self) -> _SqliteConnection:
        raise NotImplementedError

    def _failure(self, error: Exception) -> StorageError:
        return StorageError(f"The database {self._name} failed: {error}")

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    __del__ = close

    def before_fork(self) -> None:
        """Let the running transaction end, so that the child gets no half of one."""
        self._held_for_fork = self._lock.acquire(timeout=max(self._wait, 1))

    def after_fork(self, in_child: bool) -> None:
        super().after_fork(in_child)
        if self._held_for_fork:
            self._held_for_fork = False
            self._lock.release()
        elif in_child:
            _left_open.append(self._connection)
            self._lock, self._connection = threading.Lock(), None


class SqliteInMemory(_Sqlite):
    """The database of `Store()`. It has no I/O to wait for, so work runs in the caller's thread."""

    def __init__(self) -> None:
        super().__init__(())

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self._lock:
            return work(self._connection or self._connected(), *args, **kwargs)

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return self.transact_unsealed(lambda db: work(db, *args, **kwargs), True)

    async def run(self, job: Callable[[], T]) -> T:
        return job()

    def _call(self, job: Callable[[], T]) -> T:
        return job()

    def for_long_read(self) -> "closing[Database]":
        other = SqliteInMemory()
        with self._lock:
            (self._connection or self._connected()).backup(other._connected())
        return closing(other)

    def _open(self) -> Identity:
        return Identity("memory", None)

    def _connected(self) -> _SqliteConnection:
        self._connection = _connect(":memory:")
        with _copying:
            _empty_store().backup(self._connection)
        return self._connection


@cache
def _empty_store() -> _SqliteConnection:
    """A template for stores in memory.

    Copying its pages is several times quicker than creating the tables.
    """
    import atexit

    db = _connect(":memory:")
    atexit.register(db.close)
    db.executescript(f"PRAGMA page_size = 2048; BEGIN; {TABLES}; COMMIT")
    return db


def _stale_notes(db: Connection) -> dict[str, str]:
    return dict(
        db.execute(f"SELECT name, value FROM settings WHERE name LIKE '{STALE}%'").fetchall()
    )


def _forget(notes: dict[str, str], db: Connection) -> None:
    """A note that was made again since the rewrite began has another value, and stays."""
    for note in notes.items():
        db.execute("DELETE FROM settings WHERE name = ? AND value = ?", note)


class SqliteFile(_Sqlite):
    def __init__(self, path: Path, keys: Sequence[bytes], limits: Limits) -> None:
        self._path, self._name, self._wait = path, str(path), limits.storage_wait
        self._queue = WorkQueue(f"The database {path}", 1, self._wait)
        super().__init__(keys)

    def before_fork(self) -> None:
        """Close the file. A child inherits SQLite's record of its locks but not the locks, so with
        an open connection both sides could write at once. Each opens it again when it needs to.
        """
        super().before_fork()
        if self._held_for_fork and self._connection:
            self._connection.close()
            self._connection = None

    def for_long_read(self) -> "closing[Database]":
        other = SqliteFile(self._path, self._keys, Limits(storage_wait=self._wait))
        other._identity = self.identity()
        return closing(other)

    async def scrub(self, thorough: bool) -> None:
        """Empty the write-ahead log, and with `thorough` rewrite the file too if that is due.

        `secure_delete` zeroes deleted rows, but not the log, nor the stale copies that are left
        when rows move between pages.
        """
        notes = await self._outside_transaction(_stale_notes) if thorough else {}
        if REWRITE_DUE not in notes:
            await self._empty_log(0.1)
            return
        # The log is emptied first too, because beside a reader it would take in the whole new file.
        if await self._empty_log(self._wait):
            await self._outside_transaction(lambda db: db.execute("VACUUM").close())
            if await self._empty_log(self._wait):
                await self.run(lambda: self.transact_unsealed(partial(_forget, notes), True))
                return
        raise StorageError(
            f"Another program is reading {self._name}, so its write-ahead log still holds "
            "what was deleted. Call this again once that has ended."
        )

    async def _empty_log(self, wait: float) -> bool:
        """A reader prevents this. Each try keeps writers out, so turns run between short tries."""
        deadline = time.monotonic() + wait
        while not await self._outside_transaction(self._truncate_log):
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_CHECKPOINT_PAUSE)
        return True

    def _truncate_log(self, db: _SqliteConnection) -> bool:
        db.execute(f"PRAGMA busy_timeout = {int(_CHECKPOINT_WAIT * 1000)}")
        try:
            return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            db.execute(f"PRAGMA busy_timeout = {int(self._wait * 1000)}")

    async def _outside_transaction(self, work: Callable[[_SqliteConnection], T]) -> T:
        def job() -> T:
            try:
                with self._lock:
                    return work(self._connection or self._connected())
            except (sqlite3.Error, OSError) as error:
                raise self._failure(error) from error

        return await self.run(job)

    def _connected(self) -> _SqliteConnection:
        from multimodal_kit.storage.filesystems import make_folder

        make_folder(self._path.parent)
        with suppress(FileExistsError):  # SQLite gives its other files this one's permissions
            self._path.touch(mode=0o600, exist_ok=False)
        db = _connect(self._path, self._wait)
        db.set_progress_handler(made_progress, _STEPS_FOR_PROGRESS)
        try:
            self._enable_wal(db)
            db.executescript(
                "PRAGMA secure_delete = ON; PRAGMA synchronous = FULL;"
                f" PRAGMA journal_size_limit = {16 * MB}"
            )
        except BaseException:
            db.close()
            raise
        self._connection = db
        return db

    def _enable_wal(self, db: _SqliteConnection) -> None:
        """When several processes create a store at once, SQLite refuses this without waiting for
        its lock, so it is tried again here.
        """
        deadline = time.monotonic() + self._wait
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
