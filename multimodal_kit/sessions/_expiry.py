"""Clearing away what has expired, and what killed workers left behind."""

import time
from contextlib import suppress
from dataclasses import dataclass

from multimodal_kit.assets import StorageBackend
from multimodal_kit.errors import StorageError
from multimodal_kit.limits import Limits
from multimodal_kit.storage import erasure
from multimodal_kit.storage.sql import Connection, one

_BATCH = 500
_INTERVAL, _SMALL_BATCH = 60, 20  # seconds, and how much one turn clears


@dataclass
class Swept:
    """How many of each a sweep removed."""

    assets: int = 0
    sessions: int = 0
    traces: int = 0
    """Apart from those that went with their sessions."""
    orphans: int = 0
    """Blobs that no row named."""


async def sweep(backend: StorageBackend, grace: float) -> Swept:
    swept = Swept()
    while await expire(backend, swept, _BATCH):
        pass
    swept.orphans = await backend.remove_erased(None) + await backend.remove_orphans(None, grace)
    await backend.provider_files.remove_pending()
    return swept


async def expire(backend: StorageBackend, swept: Swept, most: int) -> bool:
    """Erase up to about `most` lapsed assets, sessions and traces. True if there may be more."""
    db, limits = backend.db, backend.limits
    lapsed, idle, traces = await db.read(erasure.namespaces_with_expired_keys, most), list[str](), 0
    done = [
        await backend.erase_rows(erasure.erase_lapsed_keys, namespace) for namespace in set(lapsed)
    ]
    if limits.session_retention is not None:
        idle, since = await db.read(erasure.idle_sessions, limits.session_retention, most)
        done += [
            await backend.erase_rows(erasure.erase_namespace, namespace, since)
            for namespace in idle
        ]
    if limits.trace_retention is not None:
        traces = await db.write(erasure.delete_old_traces, limits.trace_retention, most)
    for owner in {erased.owner_id for erased in done}:
        await backend.remove_erased(owner)
    if done or traces:
        await db.scrub(thorough=False)
    if done:
        await backend.provider_files.remove_pending()
    swept.assets += sum(erased.keys for erased in done)
    swept.sessions += sum(len(erased.namespaces) for erased in done)
    swept.traces += traces
    return max(len(lapsed), len(idle), traces) >= most


class GradualExpiry:
    """Now and then a turn clears away a little of what has expired, so no scheduler is needed."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend
        self._due_at = time.monotonic() + _INTERVAL
        self._is_new = not backend.in_memory

    async def run_if_due(self) -> None:
        if not self._is_new and time.monotonic() <= self._due_at:
            return
        backend, is_due = self._backend, time.monotonic() > self._due_at
        self._is_new, self._due_at = False, time.monotonic() + _INTERVAL
        with suppress(StorageError):  # this turn went well, and a later one will try again
            is_due = is_due or await backend.db.read(_is_overdue, backend.limits)
            if is_due and await expire(backend, Swept(), _SMALL_BATCH):
                self._due_at = 0


def _is_overdue(db: Connection, limits: Limits) -> bool:
    """Whether something has waited longer than a running worker would have left it.

    A process's first turn asks, or a store that only short-lived processes use would keep it all.
    """
    then, sessions, traces = db.now() - _INTERVAL, limits.session_retention, limits.trace_retention
    return bool(
        one(db, "SELECT 1 FROM assets WHERE expires_at < ? LIMIT 1", then)
        or one(db, "SELECT 1 FROM assets WHERE turn IS NOT NULL AND created_at < ? LIMIT 1", then)
        or (sessions is not None and erasure.idle_sessions(db, sessions + _INTERVAL, 1)[0])
        or (
            traces is not None
            and one(db, "SELECT 1 FROM traces WHERE ended_at < ? LIMIT 1", then - traces)
        )
    )
