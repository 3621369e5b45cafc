"""The SQL of a session's log."""

from collections.abc import Sequence
from typing import NamedTuple

from multimodal_kit.storage.database import Connection
from multimodal_kit.storage.spaces import Space, advance, claim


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
    cites: Sequence[tuple[Space, str]] = ()
    """The assets whose deletion must take this entry along."""


def read_tail(db: Connection, space: Space, known: Position) -> Tail:
    row = db.execute("SELECT revision, entries FROM spaces WHERE id = ?", (space.id,)).fetchone()
    end = Position(*row) if row else Position()
    if end == known:
        return Tail(known, end, [])
    start = known if known.revision == end.revision else Position(end.revision, 0)
    rows = db.execute(
        "SELECT data FROM entries WHERE space = ? AND seq >= ? AND seq < ? ORDER BY seq",
        (space.id, start.next_seq, end.next_seq),
    )
    return Tail(start, end, [data for (data,) in rows.fetchall()])


def append(
    db: Connection, space: Space, holder: str | None, known: Position, entries: Sequence[NewEntry]
) -> Tail:
    """Add entries, and return those that came before them since `known`."""
    claim(db, space, holder)
    missed = read_tail(db, space, known)
    advance(db, space, "entries", len(entries))
    for seq, entry in enumerate(entries, missed.end.next_seq):
        db.execute(
            "INSERT INTO entries VALUES (?, ?, ?, ?)", (space.id, seq, entry.kind, entry.data)
        )
        for home, key in entry.cites:
            db.execute("INSERT INTO citations VALUES (?, ?, ?, ?)", (space.id, seq, home.id, key))
    return missed
