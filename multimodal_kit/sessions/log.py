"""A session's append-only log, and this process's reading of it.

Each write also returns what other processes added meanwhile, so the `History` in memory is kept
up to date without reading the log again. Only a rewind or an erasure changes the log's revision, and
every process then reads it from the start.
"""

import asyncio
import weakref
from bisect import bisect_left
from collections.abc import Collection, Sequence
from math import inf
from typing import TYPE_CHECKING

from pydantic_core import PydanticSerializationError, ValidationError

from multimodal_kit._tasks import fork_safe_lock
from multimodal_kit.assets import AssetRegistry, StorageBackend
from multimodal_kit.context import History
from multimodal_kit.context.entries import Entry, load_entry
from multimodal_kit.context.history import gives_title
from multimodal_kit.errors import HistoryError
from multimodal_kit.limits import MAX_JSON_DEPTH
from multimodal_kit.messages import Message
from multimodal_kit.messages.message import nests_too_deeply
from multimodal_kit.storage import Namespace, erasure, session_sql
from multimodal_kit.storage.cache import Cache
from multimodal_kit.storage.session_sql import NewEntry, Position, Tail

if TYPE_CHECKING:
    from multimodal_kit.context.asset_text import AssetTexts
    from multimodal_kit.context.index import SessionIndex

_MANY_ENTRIES = 200  # more would keep the event loop busy for too long
_lock = fork_safe_lock()  # event loops in several threads may share a store


class SessionLog:
    """Only new entries are ever read, so a turn's cost does not grow with the session."""

    def __init__(self, backend: StorageBackend, namespace: Namespace) -> None:
        self._db, self._derived, self._namespace = backend.db, backend.derived, namespace
        self.forget()

    def forget(self) -> None:
        self.history, self._position = History(), Position()
        self.index: SessionIndex | None = None
        """Made when recall or a search first needs it."""
        self.indexed_under: object = None
        """The library and the count of withdrawals that the index was made with."""

    @property
    def position(self) -> Position:
        """How far `history` has got."""
        return self._position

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
        """Like `refresh`, with the rows too that were evicted from memory."""
        if not (await self.refresh()).evicted_until:
            return self.history
        tail = await self._db.read(session_sql.read_tail, self._namespace, Position())
        history = await asyncio.to_thread(_applied, History(), tail, ())
        with _lock:
            if tail.end == self._position:
                self.history = history
        return history

    async def entries_from(self, seq: int) -> list[tuple[int, Entry]]:
        """The entries from this number on with their numbers, those that were rewound among them."""
        start = Position(self._position.revision, seq)
        tail = await self._db.read(session_sql.read_tail, self._namespace, start)
        if len(tail.entries) > _MANY_ENTRIES:
            return await asyncio.to_thread(_loaded, tail)
        return _loaded(tail)

    async def as_of(self, length: int) -> History:
        """The history as it stood when the log had this length, without what was erased since."""
        tail = await self._db.read(session_sql.read_tail, self._namespace, Position())
        count = bisect_left(tail.seqs, length)
        earlier = tail._replace(entries=tail.entries[:count], seqs=tail.seqs[:count])
        return await asyncio.to_thread(_applied, History(), earlier, ())

    async def append(
        self,
        entries: Sequence[Entry],
        holder: str | None,
        assets: AssetRegistry,
        unattached: Collection[str] = (),
    ) -> None:
        """`unattached` are the keys of uploads that last only if one of these messages has them."""
        rows = [new_row(entry, assets, self.history, unattached) for entry in entries]
        if self.history.title_row is None:
            for at, entry in enumerate(entries):
                if entry.type == "message" and gives_title(entry):
                    rows[at] = rows[at]._replace(title=entry.message.text)
                    break
        missed = await self._db.write(
            session_sql.append, self._namespace, holder, self._position, rows
        )
        if missed is None or not self._catch_up(missed, entries):
            await self.refresh()
        elif entries[-1].type == "window":
            with _lock:
                self.history.evict_old_rows()

    def _catch_up(
        self, tail: Tail, own: Sequence[Entry] = (), built: History | None = None
    ) -> bool:
        """False if another task moved the position while the tail was read."""
        with _lock:
            if tail.start != self._position:
                if tail.start.next_seq or tail.start.revision == self._position.revision:
                    return False
                self.history, self.index = History(), None
                if self._position.revision:  # another process has erased something
                    self._derived.forget([self._namespace.id])
            self.history = built or _applied(self.history, tail, own)
            self._position = Position(tail.end.revision, tail.end.next_seq + len(own))
            return True


class ScratchLog(SessionLog):
    """A log that is never stored, for a conversation that lasts only as long as one tool call."""

    async def refresh(self, end: Position | None = None) -> History:
        return self.history

    async def append(
        self,
        entries: Sequence[Entry],
        holder: str | None,
        assets: AssetRegistry,
        unattached: Collection[str] = (),
    ) -> None:
        for entry in entries:
            self.history.apply(entry, 0)


def _loaded(tail: Tail) -> list[tuple[int, Entry]]:
    try:
        return list(zip(tail.seqs, map(load_entry, tail.entries), strict=True))
    except ValidationError:
        from multimodal_kit.sessions._damage import salvaged

        return salvaged(tail)


def _applied(history: History, tail: Tail, own: Sequence[Entry]) -> History:
    for seq, entry in _without_rewound(_loaded(tail)) if tail.entries else ():
        history.apply(entry, seq)
    for seq, entry in enumerate(own, tail.end.next_seq):
        history.apply(entry, seq)
    return history


def _without_rewound(entries: Sequence[tuple[int, Entry]]) -> list[tuple[int, Entry]]:
    kept, cut = [], inf
    for seq, entry in reversed(entries):
        if seq < cut or entry.type in session_sql.OUTLAST_REWINDS:
            kept.append((seq, entry))
        if entry.type == "rewind":
            cut = min(cut, entry.start)
    return kept[::-1]


def new_row(
    entry: Entry, assets: AssetRegistry, history: History, unattached: Collection[str] = ()
) -> NewEntry:
    """The entry as it is stored, with what storing it does to assets."""
    try:
        data = entry.__pydantic_serializer__.to_json(entry, exclude_none=True)
    except PydanticSerializationError as error:
        raise HistoryError(
            f"The message cannot be stored: {error}. Use valid Unicode text and JSON values."
        ) from error
    if entry.type == "message" and data.count(b"{") + data.count(b"[") > MAX_JSON_DEPTH:
        _check_nesting(entry.message)
    if entry.type == "summary":
        return NewEntry(entry.type, data, [(assets.home_of(k).namespace, k) for k in entry.keys])
    if entry.type == "message" and (unattached or history.rewound):
        keys = [part.key for part in entry.message.media]
        keeps = [key for key in keys if key in unattached]
        return NewEntry(entry.type, data, keeps=keeps, attaches=keys if history.rewound else ())
    return NewEntry(entry.type, data)


def _check_nesting(message: Message) -> None:
    """What is written must be readable, and the writer goes deeper than the parser."""
    inner = [part for result in message.tool_results for part in result.content]
    echoes = [getattr(part, "echo", None) for part in (*message.parts, *inner)]
    values = [*(call.arguments for call in message.tool_calls), *(e.data for e in echoes if e)]
    if any(map(nests_too_deeply, values)):
        raise HistoryError(
            f"The message cannot be stored: it holds JSON that is nested over {MAX_JSON_DEPTH} "
            "levels deep. Flatten it, or pass it as a string."
        )


class LogCache:
    """One `SessionLog` for each session that is in use or was lately, shared by its users."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = weakref.proxy(backend)  # it holds this in turn
        self._in_use = weakref.WeakValueDictionary[str, SessionLog]()
        self._recent = Cache[str, SessionLog](backend.limits.cached_sessions)
        self._asset_texts: AssetTexts | None = None
        backend.on_erasure.append(self._forget)

    def of(self, namespace: Namespace) -> SessionLog:
        log = self._in_use.get(namespace.id) or self._in_use.setdefault(
            namespace.id, SessionLog(self._backend, namespace)
        )
        self._recent.put(namespace.id, log)
        return log

    def index_of(self, log: SessionLog, library: AssetRegistry | None) -> "SessionIndex":
        under = library and library.namespace.id, log.history.withdrawals
        if log.index is None or log.indexed_under != under:
            log.indexed_under = under
            from multimodal_kit.context.asset_text import AssetTexts
            from multimodal_kit.context.index import SessionIndex

            self._asset_texts = self._asset_texts or AssetTexts(
                4 * self._backend.limits.cache_bytes
            )
            log.index = SessionIndex(self._asset_texts)
        return log.index

    def _forget(self, erased: erasure.Erased) -> None:
        for namespace in erased.namespaces:
            if log := self._in_use.get(namespace):
                log.forget()
        if erased.keys:
            for log in list(self._in_use.values()):
                if log.index:
                    log.index.forget_assets_of(erased.owner_id)
        if self._asset_texts:
            self._asset_texts.forget(erased.sources)
