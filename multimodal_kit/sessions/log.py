"""A session's log, and this process's up-to-date reading of it."""

import asyncio
import threading
from collections.abc import Sequence

from pydantic_core import PydanticSerializationError, ValidationError

from multimodal_kit.assets import AssetRegistry, StorageBackend
from multimodal_kit.context import History
from multimodal_kit.context.history import Entry, load_entry
from multimodal_kit.errors import HistoryError, StorageError
from multimodal_kit.storage import Namespace, session_sql
from multimodal_kit.storage.session_sql import NewEntry, Position, Tail

_MANY_ENTRIES = 200  # more would keep the event loop busy for too long


class Log:
    """Only new entries are ever read, so a turn's cost does not grow with the session."""

    def __init__(self, backend: StorageBackend, namespace: Namespace) -> None:
        self._db, self._derived, self._namespace = backend.db, backend.derived, namespace
        self._lock = threading.Lock()  # event loops in several threads may share a store
        self.forget()

    def forget(self) -> None:
        self.history, self._position = History(), Position()

    async def refresh(self, end: Position | None = None) -> History:
        """`end` is where the log ends, if the caller has just learned that."""
        if end and not end.next_seq and not self._position.next_seq:
            self._position = end
        while end != self._position:
            tail = await self._db.read(session_sql.read_tail, self._namespace, self._position)
            built = None
            if len(tail.entries) > _MANY_ENTRIES and not tail.start.next_seq:
                built = await asyncio.to_thread(_applied, History(), tail, ())
            if self._catch_up(tail, built=built):
                break
        return self.history

    async def whole(self) -> History:
        """Like `refresh`, with the rows too that have been let go."""
        if not (await self.refresh()).released:
            return self.history
        tail = await self._db.read(session_sql.read_tail, self._namespace, Position())
        history = await asyncio.to_thread(_applied, History(), tail, ())
        with self._lock:
            if tail.end == self._position:
                self.history = history
        return history

    async def append(
        self, entries: Sequence[Entry], holder: str | None, assets: AssetRegistry
    ) -> None:
        rows = [_row(entry, assets) for entry in entries]
        missed = await self._db.write(
            session_sql.append, self._namespace, holder, self._position, rows
        )
        if missed is None or not self._catch_up(missed, entries):
            await self.refresh()
        elif entries[-1].type == "window":
            with self._lock:
                self.history.release()

    def _catch_up(
        self, tail: Tail, own: Sequence[Entry] = (), built: History | None = None
    ) -> bool:
        """False if another task moved the position while the tail was read."""
        with self._lock:
            if tail.start != self._position:
                if tail.start.next_seq or tail.start.revision == self._position.revision:
                    return False
                self.history = History()
                if self._position.revision:  # another process has erased something
                    self._derived.forget([self._namespace.id])
            self.history = built or _applied(self.history, tail, own)
            self._position = Position(tail.end.revision, tail.end.next_seq + len(own))
            return True


def _applied(history: History, tail: Tail, own: Sequence[Entry]) -> History:
    try:
        entries = [*map(load_entry, tail.entries), *own]
    except ValidationError:  # it would quote the entry
        raise StorageError(
            "An entry of this session's history cannot be read. If a later release wrote it, "
            "upgrade multimodal-kit; if not, restore the database from a backup."
        ) from None
    for entry in entries:
        history.apply(entry)
    return history


def _row(entry: Entry, assets: AssetRegistry) -> NewEntry:
    try:
        data = entry.__pydantic_serializer__.to_json(entry, exclude_none=True)
    except PydanticSerializationError as error:
        raise HistoryError(
            f"The message cannot be stored: {error}. Use valid Unicode text and JSON values."
        ) from error
    cited = entry.keys if entry.type == "summary" else ()
    return NewEntry(entry.type, data, [(assets.home_of(key).namespace, key) for key in cited])
