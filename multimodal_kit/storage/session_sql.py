"""The SQL for a session's log, and for the lease that lets one turn at a time write to it.

Both live in the session's row in `spaces`, so one statement can take the lease and say where the
log ends, and one can check the lease and reserve room for new entries. The lease expires by the
database's clock unless it is renewed, so a worker that crashes does not keep its session.
"""

from collections.abc import Sequence
from typing import NamedTuple

from multimodal_kit._value import new_id
from multimodal_kit.storage import asset_sql, trace_sql
from multimodal_kit.storage.namespaces import INSERT_NAMESPACE, Namespace, claim, set_first_words
from multimodal_kit.storage.sql import Connection, insert_row, one

# The log.

OUTLAST_REWINDS = ("usage", "heard", "rewind", "fork")
"""The kinds of entry that still count when the stretch of the log that holds them is rewound."""


class Position(NamedTuple):
    """How far a reader has got in a log.

    The revision changes when entries are removed, and the reader must then start again.
    """

    revision: str = ""
    next_seq: int = 0


class Tail(NamedTuple):
    """The entries from `start` up to `end`."""

    start: Position
    end: Position
    entries: list[bytes]
    seqs: Sequence[int] = ()
    """The number of each entry. Erasure leaves gaps."""
    kinds: Sequence[str] = ()


class NewEntry(NamedTuple):
    kind: str
    data: bytes
    cites: Sequence[tuple[Namespace, str]] = ()
    """The assets whose deletion must take this entry along."""
    keeps: Sequence[str] = ()
    """Keys of uploads that were stored for this message, and would go with the turn without it."""
    attaches: Sequence[str] = ()
    """Keys in this message that a rewind may have removed, and that now come back."""
    title: str = ""
    """The text from which the session's default title is taken, if it has none yet."""


def read_tail(db: Connection, namespace: Namespace, known: Position) -> Tail:
    """The entries after `known`, or all of them if the log's revision has changed."""
    row = one(db, "SELECT revision, entries FROM spaces WHERE id = ?", namespace.id)
    return _tail(db, namespace, known, Position(*row) if row else Position())


def _tail(db: Connection, namespace: Namespace, known: Position, end: Position) -> Tail:
    if end == known:
        return Tail(known, end, [])
    start = known if known.revision == end.revision else Position(end.revision, 0)
    rows = db.execute(
        "SELECT data, seq, kind FROM entries WHERE space = ? AND seq >= ? AND seq < ? ORDER BY seq",
        (namespace.id, start.next_seq, end.next_seq),
    ).fetchall()
    return Tail(start, end, [r[0] for r in rows], [r[1] for r in rows], [r[2] for r in rows])


def append(
    db: Connection,
    namespace: Namespace,
    holder: str | None,
    known: Position,
    entries: Sequence[NewEntry],
) -> Tail | None:
    """Add entries, and return those that other writers have added since `known`.

    `None` means that the caller must read the log again: a new summary drew on an asset that has
    been erased meanwhile, so it was dropped.
    """
    for owner_id in sorted({home.owner_id for entry in entries for home, _ in entry.cites}):
        db.lock(owner_id)
    end = _reserve_entries(db, namespace, holder, known, len(entries))
    missed, first, stale = _tail(db, namespace, known, end), end.next_seq, False
    for seq, entry in enumerate(entries, first):
        row = namespace.id, seq, entry.kind, entry.data
        insert_row(db, "entries", "space, seq, kind, data", row)
        for key in entry.keeps:
            sql = "UPDATE assets SET turn = NULL WHERE space = ? AND key = ?"
            db.execute(sql, (namespace.id, key))
        for key in entry.attaches:
            asset_sql.bring_back(db, namespace, key, seq)
        if entry.title:
            set_first_words(db, namespace.id, entry.title)
        for home, key in dict.fromkeys(entry.cites):
            citation = home.id, key, namespace.id, seq
            insert_row(db, "citations", "asset_space, key, space, seq", citation)
            stale = stale or asset_sql.locate(db, home, key) is None
    if stale:
        drop_summaries(db, namespace.id, first)
        return None
    return missed


def _reserve_entries(
    db: Connection, namespace: Namespace, holder: str | None, known: Position, entries: int
) -> Position:
    """Lengthen the log, and return where it ended before.

    That is nearly always `known`, and an update that assumes so is cheaper than one that returns
    it.
    """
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
    """Remove the summaries and window steps from `start` on.

    Each summary builds on the one before, so the later ones have to go too. Without the window's
    steps, trimming runs afresh on the next request.
    """
    db.execute("UPDATE spaces SET revision = ? WHERE id = ?", (new_id(), namespace_id))
    later = "space = ? AND seq >= ?"
    db.execute(
        f"DELETE FROM entries WHERE {later} AND kind IN (?, ?)",
        (namespace_id, start, "summary", "window"),
    )
    db.execute(f"DELETE FROM citations WHERE {later}", (namespace_id, start))


# The lease, and the queue for it.


class LeaseRequest(NamedTuple):
    """A turn that wants a session.

    `holder` is its id, and `lease` the seconds between renewals after which it loses the session.
    """

    namespace: Namespace
    holder: str
    lease: float
    library: str | None
    """The id of the library that the turn sees."""


class Waiting(NamedTuple):
    """The answer to a turn that has joined the queue."""

    session_created_at: float
    """To tell the session from a later one of the same name."""


# A turn that ends gives up the lease, so one that is still named as its holder has died.
_NOTE_DEATH = (
    "flags = spaces.flags"
    f" | CASE WHEN spaces.holder IS NULL THEN 0 ELSE {trace_sql.FLAG_BITS['died']} END"
)
_TAKE_LEASE = (
    f"{INSERT_NAMESPACE}, holder, held_until, library) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    " ON CONFLICT (id) DO UPDATE SET holder = excluded.holder, held_until = excluded.held_until,"
    f" library = excluded.library, tainted = 0, updated_at = excluded.updated_at, {_NOTE_DEATH}"
    " WHERE spaces.queued = 0 AND spaces.held_until < excluded.updated_at"
    " RETURNING revision, entries"
)
_FREE_LEASE = "UPDATE spaces SET holder = NULL, held_until = 0, updated_at = ?"
_IF_HOLDER = "WHERE id = ? AND holder = ?"
_ADD_USAGE = (
    "input_tokens = input_tokens + ?, output_tokens = output_tokens + ?,"
    " nanodollars = nanodollars + ?"
)
_END_TURN = (
    f"{_FREE_LEASE}, turns = turns + 1, status = ?, model = coalesce(?, model), kinds = kinds | ?,"
    f" seconds = seconds + ?, {_ADD_USAGE}, flags = ({trace_sql.NO_LONGER_WAITING}) | ?"
    f" {_IF_HOLDER} RETURNING tainted"
)


def acquire(db: Connection, turn: LeaseRequest) -> Position | Waiting:
    """Take the session and return the end of its log, or else join its queue."""
    now = db.now()
    row = one(
        db, _TAKE_LEASE, *turn.namespace.new_row(now), turn.holder, now + turn.lease, turn.library
    )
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
            f" updated_at = ?, {_NOTE_DEATH} WHERE id = ? RETURNING revision, entries"
        )
        values = turn.holder, now + turn.lease, turn.library, int(len(queue) > 1), now, namespace
        return Position(*one(db, take, *values))
    ticket = queue.get(turn.holder) or max(queue.values(), default=0) + 1
    db.execute(
        "INSERT INTO waiters (space, ticket, holder, expires_at) VALUES (?, ?, ?, ?)"
        " ON CONFLICT (space, ticket) DO UPDATE SET expires_at = excluded.expires_at",
        (namespace, ticket, turn.holder, now + turn.lease),
    )
    return Waiting(row[0])


def must_wait(db: Connection, turn: LeaseRequest) -> bool:
    """Whether the session is held or another turn is next.

    It takes no lock, so that polling does not slow the holder.
    """
    now, namespace = db.now(), turn.namespace.id
    if one(db, "SELECT 1 FROM spaces WHERE id = ? AND held_until >= ?", namespace, now):
        return True
    sql = "SELECT holder FROM waiters WHERE space = ? AND expires_at >= ? ORDER BY ticket LIMIT 1"
    return one(db, sql, namespace, now) not in (None, (turn.holder,))


def renew(db: Connection, turn: LeaseRequest) -> None:
    sql = f"UPDATE spaces SET held_until = ? {_IF_HOLDER}"
    db.execute(sql, (db.now() + turn.lease, turn.namespace.id, turn.holder))


def is_held(db: Connection, namespace: Namespace, holder: str) -> bool:
    sql = f"SELECT 1 FROM spaces {_IF_HOLDER} AND held_until >= ?"
    return one(db, sql, namespace.id, holder, db.now()) is not None


def release(db: Connection, turn: LeaseRequest, ending: trace_sql.Ending | None) -> None:
    """Free the session and save the turn's `ending`, or leave the queue.

    A turn that has lost the session leaves no record.
    """
    mine, now = (turn.namespace.id, turn.holder), db.now()
    if ending is None:
        if not db.execute(f"{_FREE_LEASE} {_IF_HOLDER}", (now, *mine)).rowcount:
            _leave_queue(db, turn)
    elif row := one(db, _END_TURN, now, *ending.figures, ending.flags, *mine):
        trace_sql.insert(db, turn.namespace, turn.library, ending, tainted=row[0])


def _leave_queue(db: Connection, turn: LeaseRequest) -> None:
    db.execute(
        "DELETE FROM waiters WHERE space = ? AND holder = ?", (turn.namespace.id, turn.holder)
    )


def record_aside(
    db: Connection, namespace: Namespace, library: str | None, ending: trace_sql.Ending
) -> None:
    """Save a trace that belongs to no turn, such as a spoken exchange's, and add its usage to the
    session's.

    Nothing is saved if the session is gone.
    """
    sql = f"UPDATE spaces SET {_ADD_USAGE} WHERE id = ?"
    if db.execute(sql, (*ending.figures[-3:], namespace.id)).rowcount:
        sql = "SELECT key FROM assets WHERE space IN (?, ?) AND content IS NULL"
        erased = db.execute(sql, (namespace.id, library)).fetchall()
        tainted = any(key.encode() in (ending.trace or b"") for (key,) in erased)
        trace_sql.insert(db, namespace, library, ending, tainted)
