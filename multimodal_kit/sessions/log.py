"""A session's log, and this process's up-to-date reading of it."""

import threading
from collections.abc import Sequence

from pydantic_core import PydanticSerializationError

from multimodal_kit.assets import AssetRegistry
from multimodal_kit.context import History
from multimodal_kit.context.entries import Entry, load_entry
from multimodal_kit.errors import HistoryError
from multimodal_kit.storage import Database, Space, log_rows
from multimodal_kit.storage.log_rows import NewEntry, Position, Tail


class Log:
    """Only new entries are ever read, so a turn's cost does not grow with the session."""

    def __init__(self, db: Database, space: Space) -> None:
        self._db, self._space = db, space
        self._lock = threading.Lock()  # event loops in several threads may share a store
        self.forget()

    def forget(self) -> None:
        self.history, self._position = History(), Position()

    async def refresh(self) -> History:
        while True:
            tail = await self._db.read(log_rows.read_tail, self._space, self._position)
            if self._catch_up(tail):
                return self.history

    async def append(
        self, entries: Sequence[Entry], holder: str | None, assets: AssetRegistry
    ) -> None:
        rows = [_row(entry, assets) for entry in entries]
        missed = await self._db.write(log_rows.append, self._space, holder, self._position, rows)
        if not self._catch_up(missed, entries):
            await self.refresh()

    def _catch_up(self, tail: Tail, own: Sequence[Entry] = ()) -> bool:
        """False if another task moved the position while the tail was read."""
        with self._lock:
            if tail.start != self._position:
                if tail.start.next_seq or tail.start.revision == self._position.revision:
                    return False
                self.history = History()
            for entry in [*map(load_entry, tail.entries), *own]:
                self.history.apply(entry)
            self._position = Position(tail.end.revision, tail.end.next_seq + len(own))
            return True


def _row(entry: Entry, assets: AssetRegistry) -> NewEntry:
    try:
        data = entry.__pydantic_serializer__.to_json(entry, exclude_none=True)
    except PydanticSerializationError as error:
        raise HistoryError(
            f"The message cannot be stored: {error}. Use valid Unicode text and JSON values."
        ) from error
    cited = entry.keys if entry.type == "summary" else ()
    return NewEntry(entry.type, data, [(assets.home_of(key).space, key) for key in cited])
