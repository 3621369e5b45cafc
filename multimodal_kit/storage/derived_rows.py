"""The SQL of what is derived from a content or a space, providers' copies among it."""

from multimodal_kit.storage.blobs import new_id
from multimodal_kit.storage.database import Connection


def _exists(db: Connection, source: str) -> bool:
    sql = "SELECT 1 FROM contents WHERE id = ? UNION ALL SELECT 1 FROM spaces WHERE id = ?"
    return bool(db.execute(sql, (source, source)).fetchall())


def find(db: Connection, source: str, name: str) -> tuple[bytes, str | None] | None:
    sql = "SELECT data, blob FROM derived WHERE source = ? AND name = ?"
    row = db.execute(sql, (source, name)).fetchone()
    return (row[0], row[1]) if row else None


def insert(db: Connection, source: str, name: str, data: bytes, blob: str | None) -> bool:
    """False if another worker was first, or the source has been erased meanwhile."""
    sql = "INSERT INTO derived VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
    return _exists(db, source) and db.execute(sql, (source, name, data, blob)).rowcount > 0


def find_file(db: Connection, source: str, name: str, account: str) -> bytes | None:
    sql = "SELECT data FROM provider_files WHERE source = ? AND name = ? AND account = ?"
    row = db.execute(sql, (source, name, account)).fetchone()
    return row[0] if row else None


def insert_file(db: Connection, source: str, name: str, account: str, data: bytes) -> None:
    """A copy that this one supersedes, or one of an erased source, is left pending removal."""
    db.execute(
        "UPDATE provider_files SET source = NULL WHERE source = ? AND name = ? AND account = ?",
        (source, name, account),
    )
    row = (new_id(), source if _exists(db, source) else None, name, account, data)
    db.execute("INSERT INTO provider_files VALUES (?, ?, ?, ?, ?)", row)


def pending_files(db: Connection) -> list[tuple[str, bytes]]:
    return db.execute("SELECT id, data FROM provider_files WHERE source IS NULL").fetchall()


def forget_file(db: Connection, file_id: str) -> None:
    db.execute("DELETE FROM provider_files WHERE id = ?", (file_id,))
