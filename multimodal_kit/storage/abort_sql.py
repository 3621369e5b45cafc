"""The SQL by which one worker asks the others to stop their work in a session.

A request is only the time at which it was made, so it needs no answer and no clearing away: it
stops what had begun by then. It is a row in `derived`, and so is erased with its session.
"""

from collections.abc import Sequence
from typing import NamedTuple

from multimodal_kit.storage.namespaces import Namespace
from multimodal_kit.storage.sql import Connection, marks, one

_NAME = "abort"
_MICROSECONDS = 10**6
_BATCH = 500


class AbortState(NamedTuple):
    created_at: float
    """To tell the session from a later one of the same name."""
    seconds_ago: float | None
    """Since the latest request. Workers' clocks may differ, so it is not given as a time."""


def request_abort(db: Connection, namespace: Namespace) -> int:
    """Returns the number of turns that hold the session or wait for it."""
    db.lock(namespace.owner_id)
    now = db.now()
    if not (row := one(db, "SELECT held_until FROM spaces WHERE id = ?", namespace.id)):
        return 0
    db.execute(
        "INSERT INTO derived (source, name, size, sums, data) VALUES (?, ?, ?, ?, ?)"
        " ON CONFLICT (source, name) DO UPDATE SET size = excluded.size",
        (namespace.id, _NAME, int(now * _MICROSECONDS), b"", b""),
    )
    sql = "SELECT count(*) FROM waiters WHERE space = ? AND expires_at >= ?"
    return int((row[0] >= now) + one(db, sql, namespace.id, now)[0])


def abort_states(db: Connection, namespace_ids: Sequence[str]) -> dict[str, AbortState]:
    """By id, for those of these sessions that exist."""
    states = {}
    for start in range(0, len(namespace_ids), _BATCH):
        batch = namespace_ids[start : start + _BATCH]
        sql = (
            "SELECT s.id, s.created_at, d.size FROM spaces s"
            f" LEFT JOIN derived d ON d.source = s.id AND d.name = ? WHERE s.id IN ({marks(batch)})"
        )
        for id, created_at, at in db.execute(sql, (_NAME, *batch)).fetchall():
            states[id] = AbortState(created_at, at and db.now() - at / _MICROSECONDS)
    return states
