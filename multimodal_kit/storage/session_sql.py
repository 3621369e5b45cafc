"""The SQL of a session's log."""

from collections.abc import Sequence
from typing import NamedTuple

from multimodal_kit._value import new_id
from multimodal_kit.storage import asset_sql, trace_sql
from multimodal_kit.storage.database import Connection, one
from multimodal_kit.storage.namespaces import CREATE, Namespace, claim


class Position(NamedTuple):
    """How far a reader has got. Under another revision it must start again."""

    revision: str = ""
    next_seq: int = 0


class Tail(NamedTuple):
    """The entries from `start` up to `end`."""

    start: Position
    end: Position
    entries: list[bytes]


class NewEntry(NamedTuple):
    kind: str
    data: bytes
    cites: Sequence[tuple[Namespace, str]] = ()
    """The assets whose deletion must take this entry along."""


def read_tail(db: Connection, namespace: Namespace, known: Position) -> Tail:
    row = one(db, "SELECT revision, entries FROM spaces WHERE id = ?", namespace.id)
    return _tail(db, namespace, known, Position(*row) if row else Position())


def _tail(db: Connection, namespace: Namespace, known: Position, end: Position) -> Tail:
    if end == known:
        return Tail(known, end, [])
    start = known if known.revision == end.revision else Position(end.revision, 0)
    rows = db.execute(
        "SELECT data FROM entries WHERE space = ? AND seq >= ? AND seq < ? ORDER BY seq",
        (namespace.id, start.next_seq, end.next_seq),
    )
    return Tail(start, end, [data for (data,) in rows.fetchall()])


def append(
    db: Connection,
    namespace: Namespace,
    holder: str | None,
    known: Position,
    entries: Sequence[NewEntry],
) -> Tail | None:
    """Add entries, and return those that came before them since `known`.

    `None` means that the log must be read again: an entry drew on an asset that has been erased.
    """
    for owner_id in sorted({home.owner_id for entry in entries for home, _ in entry.cites}):
        db.lock(owner_id)
    end = _make_room(db, namespace, holder, known, len(entries))
    missed, first, stale = _tail(db, namespace, known, end), end.next_seq, False
    for seq, entry in enumerate(entries, first):
        db.execute(
            "INSERT INTO entries VALUES (?, ?, ?, ?)", (namespace.id, seq, entry.kind, entry.data)
        )
        for home, key in dict.fromkeys(entry.cites):
            db.execute(
                "INSERT INTO citations VALUES (?, ?, ?, ?)", (home.id, key, namespace.id, seq)
            )
            stale = stale or asset_sql.locate(db, home, key) is None
    if stale:
        drop_summaries(db, namespace.id, first)
        return None
    return missed


def _make_room(
    db: Connection, namespace: Namespace, holder: str | None, known: Position, entries: int
) -> Position:
    """Where the log ended. That is nearly always `known`, and checking costs less than asking."""
    sql = (
        "UPDATE spaces SET entries = ? WHERE id = ? AND holder = ? AND revision = ? AND entries = ?"
    )
    if (
        holder
        and db.execute(sql, (known.next_seq + entries, namespace.id, holder, *known)).rowcount
    ):
        return known
    revision, length = claim(db, namespace, holder, entries)
    return Position(revision, length - entries)


def drop_summaries(db: Connection, namespace_id: str, start: int) -> None:
    """Each summary builds on the last, so later ones go too. Without its steps, trimming reruns."""
    db.execute("UPDATE spaces SET revision = ? WHERE id = ?", (new_id(), namespace_id))
    later = "space = ? AND seq >= ?"
    db.execute(
        f"DELETE FROM entries WHERE {later} AND kind IN (?, ?)",
        (namespace_id, start, "summary", "window"),
    )
    db.execute(f"DELETE FROM citations WHERE {later}", (namespace_id, start))


class LeaseRequest(NamedTuple):
    namespace: Namespace
    holder: str
    lease: float
    library: str | None
    """The id of the library that the turn sees."""


class Waiting(NamedTuple):
    session_created_at: float
    """To tell the session from a later one of the same name."""


_TAKE = (
    f"{CREATE}, holder, held_until, library) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    " ON CONFLICT (id) DO UPDATE SET holder = excluded.holder, held_until = excluded.held_until,"
    " library = excluded.library, tainted = 0, updated_at = excluded.updated_at"
    " WHERE spaces.queued = 0 AND spaces.held_until < excluded.updated_at"
    " RETURNING revision, entries"
)
_FREE = "UPDATE spaces SET holder = NULL, held_until = 0, updated_at = ?"
_MINE = "WHERE id = ? AND holder = ?"
_SPENT = (
    "input_tokens = input_tokens + ?, output_tokens = output_tokens + ?,"
    " nanodollars = nanodollars + ?"
)
_END_TURN = (
    f"{_FREE}, turns = turns + 1, status = ?, model = coalesce(?, model), kinds = kinds | ?,"
    f" seconds = seconds + ?, {_SPENT} {_MINE} RETURNING tainted"
)


def acquire(db: Connection, turn: LeaseRequest) -> Position | Waiting:
    """Take the session and return the end of its log, or else join its queue."""
    now = db.now()
    row = one(db, _TAKE, *turn.namespace.new_row(now), turn.holder, now + turn.lease, turn.library)
    return Position(*row) if row else poll_queue(db, turn, None)


def poll_queue(db: Connection, turn: LeaseRequest, since: Waiting | None) -> Position | Waiting:
    """Take the session if this turn is next and it is free. If not, keep a place in the queue."""
    namespace = turn.namespace.id
    lock = "UPDATE spaces SET queued = 1 WHERE id = ? RETURNING created_at, held_until"
    row, now = one(db, lock, namespace), db.now()
    if row is None or (since and since.session_created_at != row[0]):
        raise turn.namespace.lost()
    db.execute("DELETE FROM waiters WHERE space = ? AND expires_at < ?", (namespace, now))
    sql = "SELECT holder, ticket FROM waiters WHERE space = ? ORDER BY ticket"
    queue = dict(db.execute(sql, (namespace,)).fetchall())
    if row[1] < now and next(iter(queue), turn.holder) == turn.holder:
        _leave_queue(db, turn)
        take = (
            "UPDATE spaces SET holder = ?, held_until = ?, library = ?, tainted = 0, queued = ?,"
            " updated_at = ? WHERE id = ? RETURNING revision, entries"
        )
        values = turn.holder, now + turn.lease, turn.library, int(len(queue) > 1), now, namespace
        return Position(*one(db, take, *values))
    ticket = queue.get(turn.holder) or max(queue.values(), default=0) + 1
    db.execute(
        "INSERT INTO waiters VALUES (?, ?, ?, ?)"
        " ON CONFLICT (space, ticket) DO UPDATE SET expires_at = excluded.expires_at",
        (namespace, ticket, turn.holder, now + turn.lease),
    )
    return Waiting(row[0])


def must_wait(db: Connection, turn: LeaseRequest) -> bool:
    """A look that takes no lock, so that waiting does not slow the holder."""
    now, namespace = db.now(), turn.namespace.id
    if one(db, "SELECT 1 FROM spaces WHERE id = ? AND held_until >= ?", namespace, now):
        return True
    sql = "SELECT holder FROM waiters WHERE space = ? AND expires_at >= ? ORDER BY ticket LIMIT 1"
    return one(db, sql, namespace, now) not in (None, (turn.holder,))


def renew(db: Connection, turn: LeaseRequest) -> None:
    sql = f"UPDATE spaces SET held_until = ? {_MINE}"
    db.execute(sql, (db.now() + turn.lease, turn.namespace.id, turn.holder))


def release(db: Connection, turn: LeaseRequest, ending: trace_sql.Ending | None) -> None:
    """Free the session or leave its queue. A turn that has lost the session leaves no record."""
    mine, now = (turn.namespace.id, turn.holder), db.now()
    if ending is None:
        if not db.execute(f"{_FREE} {_MINE}", (now, *mine)).rowcount:
            _leave_queue(db, turn)
    elif row := one(db, _END_TURN, now, *ending.figures, *mine):
        trace_sql.insert(db, turn.namespace, turn.library, ending, tainted=row[0])


def record_aside(
    db: Connection, namespace: Namespace, library: str | None, ending: trace_sql.Ending
) -> None:
    """Keep what was done beside a session's turns, unless the session is gone."""
    sql = f"UPDATE spaces SET {_SPENT} WHERE id = ?"
    if db.execute(sql, (*ending.figures[-3:], namespace.id)).rowcount:
        sql = "SELECT key FROM assets WHERE space IN (?, ?) AND content IS NULL"
        erased = db.execute(sql, (namespace.id, library)).fetchall()
        tainted = any(key.encode() in (ending.trace or b"") for (key,) in erased)
        trace_sql.insert(db, namespace, library, ending, tainted)


def _leave_queue(db: Connection, turn: LeaseRequest) -> None:
    db.execute(
        "DELETE FROM waiters WHERE space = ? AND holder = ?", (turn.namespace.id, turn.holder)
    )


def is_held(db: Connection, namespace: Namespace, holder: str) -> bool:
    sql = f"SELECT 1 FROM spaces {_MINE} AND held_until >= ?"
    return one(db, sql, namespace.id, holder, db.now()) is not None
