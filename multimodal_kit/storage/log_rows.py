"""The SQL of a session's log."""

from collections.abc import Sequence
from typing import NamedTuple

from multimodal_kit.storage import asset_rows
from multimodal_kit.storage.blobs import new_id
from multimodal_kit.storage.database import Connection, one
from multimodal_kit.storage.spaces import Space, claim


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
    row = one(db, "SELECT revision, entries FROM spaces WHERE id = ?", space.id)
    return _tail(db, space, known, Position(*row) if row else Position())


def _tail(db: Connection, space: Space, known: Position, end: Position) -> Tail:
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
) -> Tail | None:
    """Add entries, and return those that came before them since `known`.

    `None` means that the log must be read again: an entry drew on an asset that has been erased.
    """
    for owner_id in sorted({home.owner_id for entry in entries for home, _ in entry.cites}):
        db.lock(owner_id)
    end = _make_room(db, space, holder, known, len(entries))
    missed, first, stale = _tail(db, space, known, end), end.next_seq, False
    for seq, entry in enumerate(entries, first):
        db.execute(
            "INSERT INTO entries VALUES (?, ?, ?, ?)", (space.id, seq, entry.kind, entry.data)
        )
        for home, key in dict.fromkeys(entry.cites):
            db.execute("INSERT INTO citations VALUES (?, ?, ?, ?)", (home.id, key, space.id, seq))
            stale = stale or asset_rows.locate(db, home, key) is None
    if stale:
        drop_summaries(db, space.id, first)
        return None
    return missed


def _make_room(
    db: Connection, space: Space, holder: str | None, known: Position, entries: int
) -> Position:
    """Where the log ended. That is nearly always `known`, and checking costs less than asking."""
    sql = (
        "UPDATE spaces SET entries = ? WHERE id = ? AND holder = ? AND revision = ? AND entries = ?"
    )
    if holder and db.execute(sql, (known.next_seq + entries, space.id, holder, *known)).rowcount:
        return known
    revision, length = claim(db, space, holder, entries)
    return Position(revision, length - entries)


def drop_summaries(db: Connection, space_id: str, start: int) -> None:
    """Each summary builds on the last, so later ones go too. Without its steps, trimming reruns."""
    db.execute("UPDATE spaces SET revision = ? WHERE id = ?", (new_id(), space_id))
    later = "space = ? AND seq >= ?"
    db.execute(
        f"DELETE FROM entries WHERE {later} AND kind IN (?, ?)",
        (space_id, start, "summary", "window"),
    )
    db.execute(f"DELETE FROM citations WHERE {later}", (space_id, start))
