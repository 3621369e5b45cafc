"""The SQL that finds what has outlived its time."""

from multimodal_kit.storage.asset_rows import IN_ITS_TURN
from multimodal_kit.storage.database import Connection


def keys(db: Connection, most: int) -> dict[str, list[str]]:
    """By space: the keys that have expired, or whose turn died before it could erase them."""
    found: dict[str, list[str]] = {}
    for condition in ("expires_at <= ?", f"turn IS NOT NULL AND NOT {IN_ITS_TURN}"):
        sql = f"SELECT space, key FROM assets WHERE {condition} LIMIT ?"
        for space, key in db.execute(sql, (db.now(), most)).fetchall():
            found.setdefault(space, []).append(key)
    return found


def sessions(db: Connection, age: float, most: int) -> tuple[list[str], float]:
    """The sessions that have been idle for `age` seconds, and the time that long ago."""
    now = db.now()
    sql = "SELECT id FROM spaces WHERE updated_at < ? AND held_until < ? AND name <> ? LIMIT ?"
    return [id for (id,) in db.execute(sql, (now - age, now, "", most)).fetchall()], now - age


def delete_traces(db: Connection, age: float, most: int) -> int:
    sql = "DELETE FROM traces WHERE id IN (SELECT id FROM traces WHERE ended_at < ? LIMIT ?)"
    return db.execute(sql, (db.now() - age, most)).rowcount
