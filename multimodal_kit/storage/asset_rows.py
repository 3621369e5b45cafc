"""The SQL of keys and the contents that they name."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from multimodal_kit.storage.database import Connection, marks
from multimodal_kit.storage.spaces import Space, advance

_LIVE = (
    "SELECT content, info FROM assets WHERE space = ? AND content IS NOT NULL"
    " AND (expires_at IS NULL OR expires_at > ?)"
)
_BATCH = 500


class AssetRow(NamedTuple):
    content: str
    info: bytes


def find(db: Connection, space: Space, keys: Sequence[str]) -> list[AssetRow]:
    """The rows of those keys that are neither deleted nor expired."""
    rows = []
    for start in range(0, len(keys), _BATCH):
        batch = keys[start : start + _BATCH]
        sql = f"{_LIVE} AND key IN ({marks(batch)})"
        rows += db.execute(sql, (space.id, time.time(), *batch)).fetchall()
    return [AssetRow(*row) for row in rows]


def list_live(db: Connection, space: Space) -> list[AssetRow]:
    rows = db.execute(f"{_LIVE} ORDER BY position", (space.id, time.time())).fetchall()
    return [AssetRow(*row) for row in rows]


def is_taken(db: Connection, space: Space, key: str) -> bool:
    """Whether the key was ever given out here."""
    sql = "SELECT 1 FROM assets WHERE space = ? AND key = ?"
    return db.execute(sql, (space.id, key)).fetchone() is not None


def adopt_content(db: Connection, owner: str, blob: str, digest: str, size: int) -> str:
    """Record a new blob, unless the owner has these bytes already. Returns the one to use."""
    rows = db.execute(
        "INSERT INTO contents (id, owner, digest, size) VALUES (?, ?, ?, ?)"
        " ON CONFLICT (owner, digest) DO UPDATE SET size = excluded.size RETURNING id",
        (blob, owner, digest, size),
    )
    return str(rows.fetchall()[0][0])


def insert(db: Connection, space: Space, key: str, row: AssetRow, expires_at: float | None) -> None:
    position = advance(db, space, "assets")
    sql = "INSERT INTO assets VALUES (?, ?, ?, ?, ?, ?)"
    db.execute(sql, (space.id, key, position, row.content, expires_at, row.info))
