"""The SQL of keeping traces."""

from typing import NamedTuple

from multimodal_kit.storage.database import Connection, one
from multimodal_kit.storage.spaces import Space

KIND_BITS = {"image": 1, "audio": 2, "video": 4, "document": 8, "file": 16}


class Figures(NamedTuple):
    """What lists show of a turn, and filter by. A session has the same columns."""

    status: str
    model: str | None
    kinds: int
    seconds: float
    input_tokens: int | None
    output_tokens: int | None
    nanodollars: int | None


class Ending(NamedTuple):
    """What a finished turn leaves behind."""

    figures: Figures
    trace_id: str
    request_id: str
    trace: bytes | None
    keep_newest: int | None
    """For SQLite in memory, where row ids follow the order of insertion."""


def insert(
    db: Connection, space: Space, library: str | None, ending: Ending, tainted: bool
) -> None:
    """`tainted` says that an asset was erased while the turn ran."""
    if (data := ending.trace) is None:
        return
    if tainted:
        from multimodal_kit.storage.scrubbing import scrubbed

        sql = "SELECT key FROM assets WHERE space IN (?, ?) AND content IS NOT NULL"
        live = {key for (key,) in db.execute(sql, (space.id, library)).fetchall()}
        data = scrubbed(data, live.__contains__)
    head = ending.trace_id, space.id, space.owner_id, library, ending.request_id, db.now()
    sql = "INSERT INTO traces VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    db.execute(sql, (*head, *ending.figures, data))
    if ending.keep_newest is not None:
        db.execute(
            "DELETE FROM traces WHERE rowid <= last_insert_rowid() - ?", (ending.keep_newest,)
        )


def find(db: Connection, trace_id: str, owner_id: str | None) -> bytes | None:
    row = one(db, "SELECT data, owner FROM traces WHERE id = ?", trace_id)
    return row[0] if row and owner_id in (None, row[1]) else None


def library_seen(db: Connection, trace_id: str) -> tuple[str | None] | None:
    """The owner of the library that a turn saw, or `None` if there is no such trace.

    A library that was erased and begun again has given its keys to other files, and does not count.
    """
    sql = (
        "SELECT s.owner_name FROM traces t LEFT JOIN spaces s"
        " ON s.id = t.library AND s.created_at <= t.ended_at WHERE t.id = ?"
    )
    row = one(db, sql, trace_id)
    return (row[0],) if row else None
