"""The SQL of traces."""

from multimodal_kit.storage.database import Connection
from multimodal_kit.storage.spaces import Space
from multimodal_kit.tracing import Trace, dump_trace, load_trace


def insert(db: Connection, space: Space, trace: Trace) -> None:
    root = trace.spans[0]
    row = (trace.id, space.id, space.owner, root.status, root.started_at, dump_trace(trace))
    db.execute("INSERT INTO traces VALUES (?, ?, ?, ?, ?, ?)", row)


def keep_newest(db: Connection, count: int) -> None:
    """For SQLite in memory, where row ids follow the order of insertion."""
    db.execute("DELETE FROM traces WHERE rowid <= (SELECT max(rowid) FROM traces) - ?", (count,))


def find(db: Connection, trace_id: str) -> Trace | None:
    row = db.execute("SELECT data FROM traces WHERE id = ?", (trace_id,)).fetchone()
    return load_trace(row[0]) if row else None


def newest(db: Connection, owner: str | None, space: Space | None, limit: int) -> list[Trace]:
    filters = {"owner": owner, "space": space and space.id}
    given = {column: value for column, value in filters.items() if value is not None}
    where = " AND ".join([f"{column} = ?" for column in given]) or "TRUE"
    sql = f"SELECT data FROM traces WHERE {where} ORDER BY started_at DESC LIMIT ?"
    return [load_trace(data) for (data,) in db.execute(sql, (*given.values(), limit)).fetchall()]
