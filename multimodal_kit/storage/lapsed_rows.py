"""The SQL that finds what has outlived its time."""

from multimodal_kit.storage.asset_rows import IN_ITS_TURN
from multimodal_kit.storage.database import Connection

# A key has expired, or its turn died before it could erase it.
_LAPSED = ("expires_at <= ?", f"turn IS NOT NULL AND NOT {IN_ITS_TURN}")


def spaces_with_keys(db: Connection, most: int) -> list[str]:
    """The space of each of the first lapsed keys."""
    queries = [f"SELECT space FROM assets WHERE {test} LIMIT ?" for test in _LAPSED]
    return [id for sql in queries for (id,) in db.execute(sql, (db.now(), most)).fetchall()]


def keys(db: Connection, space_id: str) -> list[str]:
    sql = f"SELECT key FROM assets WHERE space = ? AND ({' OR '.join(_LAPSED)})"
    return [key for (key,) in db.execute(sql, (space_id, db.now(), db.now())).fetchall()]


def sessions(db: Connection, age: float, most: int) -> tuple[list[str], float]:
    """The sessions that have been idle for `age` seconds, and the time that long ago."""
    now = db.now()
    sql = "SELECT id FROM spaces WHERE updated_at < ? AND held_until < ? AND name <> ? LIMIT ?"
    return [id for (id,) in db.execute(sql, (now - age, now, "", most)).fetchall()], now - age


def delete_traces(db: Connection, age: float, most: int) -> int:
    sql = "DELETE FROM traces WHERE id IN (SELECT id FROM traces WHERE ended_at < ? LIMIT ?)"
    return db.execute(sql, (db.now() - age, most)).rowcount
