"""A session's append-only log, this process's reading of it, and the rules for what enters it.

Each write also returns what other processes added meanwhile, so the `History` in memory is kept
up to date without reading the log again.
"""

import asyncio
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic_core import PydanticSerializationError, ValidationError

from multimodal_kit.assets import AssetRegistry, StorageBackend
from multimodal_kit.context import VIEW_TOOL, History
from multimodal_kit.context.entries import Entry, load_entry
from multimodal_kit.errors import AssetNotFoundError, HistoryError, StorageError
from multimodal_kit.messages import (
    MediaPart,
    Message,
    ToolCallPart,
    media_part,
)
from multimodal_kit.storage import Namespace, erasure, session_sql
from multimodal_kit.storage.cache import Cache
from multimodal_kit.storage.session_sql import NewEntry, Position, Tail

if TYPE_CHECKING:
    from multimodal_kit.context.asset_text import AssetTexts
    from multimodal_kit.context.index import SessionIndex

_MANY_ENTRIES = 200  # more would keep the event loop busy for too long


class SessionLog:
    """Only new entries are ever read, so a turn's cost does not grow with the session."""

    def __init__(self, backend: StorageBackend, namespace: Namespace) -> None:
        self._db, self._derived, self._namespace = backend.db, backend.derived, namespace
        self._lock = threading.Lock()  # event loops in several threads may share a store
        self.forget()

    def forget(self) -> None:
        self.history, self._position = History(), Position()
        self.index: SessionIndex | None = None
        """Made when recall or a search first needs it."""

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
                self.history.evict_old_rows()

    def _catch_up(
        self, tail: Tail, own: Sequence[Entry] = (), built: History | None = None
    ) -> bool:
        """False if another task moved the position while the tail was read."""
        with self._lock:
            if tail.start != self._position:
                if tail.start.next_seq or tail.start.revision == self._position.revision:
                    return False
                self.history, self.index = History(), None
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

    def index_of(self, log: SessionLog) -> "SessionIndex":
        if log.index is None:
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


# What may enter history, so that it stays valid for every provider.

INTERRUPTED = "interrupted: it is not known whether this call took effect"
UNAPPROVED = "denied: the user went on without approving this call"

_MEDIA = {"image", "audio", "video", "document", "file"}
_ALLOWED = {
    "system": {"text"},
    "user": {"text", *_MEDIA},
    "assistant": {"text", "reasoning", "tool_call", "provider_tool", *_MEDIA},
    "tool": {"tool_result"},
}


def closing_results(history: History) -> list[Message]:
    """A result for each call that has none."""
    return _closings(history.open_calls, history)


def _closings(calls: Mapping[str, ToolCallPart], history: History) -> list[Message]:
    paused = not calls.keys().isdisjoint(history.awaiting_approval)
    return [
        Message.tool(call, UNAPPROVED if paused else INTERRUPTED, is_error=True)
        for call in calls.values()
    ]


def with_closings(history: History, messages: Sequence[Message]) -> list[Message]:
    """The messages, with a result put in for each call that they would leave unanswered."""
    waiting, valid = dict(history.open_calls), list[Message]()
    for message in messages:
        if message.role != "tool":
            valid += _closings(waiting, history) if waiting else ()
            waiting = {call.id: call for call in message.tool_calls}
        for result in message.tool_results:
            if waiting.pop(result.call_id, None) is None:
                raise HistoryError(
                    f"No call {result.call_id!r} is waiting for a result. Append each result once, "
                    "straight after the message with its call."
                )
        valid.append(message)
    return valid


async def check_message(message: Message, assets: AssetRegistry) -> None:
    if not isinstance(message, Message):
        raise TypeError(f"Append a Message or a GenerateResponse, not {type(message).__name__}.")
    if stray := {part.type for part in message.parts} - _ALLOWED[message.role]:
        raise HistoryError(
            f"A {message.role} message cannot hold {', '.join(sorted(stray))}. "
            "Media belongs in a user message; to keep it in view, use session.pin(key)."
        )
    media = message.media
    if message.role in ("user", "system") and not media and not message.text.strip():
        raise HistoryError(f"The {message.role} message is empty. Give it text or media.")
    if len({call.id for call in message.tool_calls}) < len(message.tool_calls):
        raise HistoryError("Two tool calls of one message share an id. Give each its own.")
    found = await assets.find(part.key for part in media) if media else {}
    for part in media:
        if part.key not in found or found[part.key].kind != part.type:
            raise AssetNotFoundError(await assets.explain_missing(part.key, part.type))


async def with_members(message: Message, assets: AssetRegistry) -> Message:
    """The message with what was unpacked from each archive or mail placed after it."""
    containers = [part.key for part in message.media if part.type in ("document", "file")]
    found = await assets.find(containers) if containers else {}
    if not (members := [key for asset in found.values() for key in asset.info.members]):
        return message
    found |= await assets.find(members)
    placed = {part.key for part in message.media}

    def expanded(parts: Sequence[Any]) -> Iterator[Any]:
        for part in parts:
            if part.type == "tool_result":
                is_look = part.name == VIEW_TOOL
                yield (
                    part
                    if is_look
                    else part.model_copy(update={"content": tuple(expanded(part.content))})
                )
                continue
            yield part
            if isinstance(part, MediaPart) and part.key in found:
                keys = [k for k in found[part.key].info.members if k in found and k not in placed]
                placed.update(keys)
                yield from expanded([media_part(found[key].kind, key, part.view) for key in keys])

    return message.model_copy(update={"parts": tuple(expanded(message.parts))})
