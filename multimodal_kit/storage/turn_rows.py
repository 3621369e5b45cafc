"""The SQL of who holds a session, and who waits for it. Times are the database's own."""

from typing import NamedTuple

from multimodal_kit.storage import trace_rows
from multimodal_kit.storage.database import Connection, one
from multimodal_kit.storage.log_rows import Position
from multimodal_kit.storage.spaces import CREATE, Space


class Claimant(NamedTuple):
    space: Space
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


def arrive(db: Connection, turn: Claimant) -> Position | Waiting:
    """Take the session and return the end of its log, or else join its queue."""
    now = db.now()
    row = one(db, _TAKE, *turn.space.new_row(now), turn.holder, now + turn.lease, turn.library)
    return Position(*row) if row else move_up(db, turn, None)


def move_up(db: Connection, turn: Claimant, since: Waiting | None) -> Position | Waiting:
    """Take the session if this turn is next and it is free. If not, keep a place in the queue."""
    space = turn.space.id
    lock = "UPDATE spaces SET queued = 1 WHERE id = ? RETURNING created_at, held_until"
    row, now = one(db, lock, space), db.now()
    if row is None or (since and since.session_created_at != row[0]):
        raise turn.space.lost()
    db.execute("DELETE FROM waiters WHERE space = ? AND expires_at < ?", (space, now))
    sql = "SELECT holder, ticket FROM waiters WHERE space = ? ORDER BY ticket"
    queue = dict(db.execute(sql, (space,)).fetchall())
    if row[1] < now and next(iter(queue), turn.holder) == turn.holder:
        _leave_queue(db, turn)
        take = (
            "UPDATE spaces SET holder = ?, held_until = ?, library = ?, tainted = 0, queued = ?,"
            " updated_at = ? WHERE id = ? RETURNING revision, entries"
        )
        values = turn.holder, now + turn.lease, turn.library, int(len(queue) > 1), now, space
        return Position(*one(db, take, *values))
    ticket = queue.get(turn.holder) or max(queue.values(), default=0) + 1
    db.execute(
        "INSERT INTO waiters VALUES (?, ?, ?, ?)"
        " ON CONFLICT (space, ticket) DO UPDATE SET expires_at = excluded.expires_at",
        (space, ticket, turn.holder, now + turn.lease),
    )
    return Waiting(row[0])


def must_wait(db: Connection, turn: Claimant) -> bool:
    """A look that takes no lock, so that waiting does not slow the holder."""
    now, space = db.now(), turn.space.id
    if one(db, "SELECT 1 FROM spaces WHERE id = ? AND held_until >= ?", space, now):
        return True
    sql = "SELECT holder FROM waiters WHERE space = ? AND expires_at >= ? ORDER BY ticket LIMIT 1"
    return one(db, sql, space, now) not in (None, (turn.holder,))


def renew(db: Connection, turn: Claimant) -> None:
    sql = f"UPDATE spaces SET held_until = ? {_MINE}"
    db.execute(sql, (db.now() + turn.lease, turn.space.id, turn.holder))


def release(db: Connection, turn: Claimant, ending: trace_rows.Ending | None) -> None:
    """Free the session or leave its queue. A turn that has lost the session leaves no record."""
    mine, now = (turn.space.id, turn.holder), db.now()
    if ending is None:
        if not db.execute(f"{_FREE} {_MINE}", (now, *mine)).rowcount:
            _leave_queue(db, turn)
    elif row := one(db, _END_TURN, now, *ending.figures, *mine):
        trace_rows.insert(db, turn.space, turn.library, ending, tainted=row[0])


def record_aside(
    db: Connection, space: Space, library: str | None, ending: trace_rows.Ending
) -> None:
    """Keep what was done beside a session's turns, unless the session is gone."""
    sql = f"UPDATE spaces SET {_SPENT} WHERE id = ?"
    if db.execute(sql, (*ending.figures[-3:], space.id)).rowcount:
        sql = "SELECT key FROM assets WHERE space IN (?, ?) AND content IS NULL"
        erased = db.execute(sql, (space.id, library)).fetchall()
        tainted = any(key.encode() in (ending.trace or b"") for (key,) in erased)
        trace_rows.insert(db, space, library, ending, tainted)


def _leave_queue(db: Connection, turn: Claimant) -> None:
    db.execute("DELETE FROM waiters WHERE space = ? AND holder = ?", (turn.space.id, turn.holder))


def is_held(db: Connection, space: Space, holder: str) -> bool:
    sql = f"SELECT 1 FROM spaces {_MINE} AND held_until >= ?"
    return one(db, sql, space.id, holder, db.now()) is not None
