"""The SQL of what is derived from a content or a space, providers' copies among it."""

from multimodal_kit.storage import blob_rows
from multimodal_kit.storage.blobs import OWNER_DIGITS, Blob, new_id
from multimodal_kit.storage.database import Connection, one


def _hold(db: Connection, source: str) -> bool:
    """Keep the source from being erased until this transaction ends. False if it has been."""
    db.lock(source[:OWNER_DIGITS])
    sql = "SELECT 1 FROM contents WHERE id = ? UNION ALL SELECT 1 FROM spaces WHERE id = ?"
    return one(db, sql, source, source) is not None


def find(db: Connection, source: str, name: str) -> tuple[bytes, Blob] | None:
    sql = "SELECT data, blob, size, sums FROM derived WHERE source = ? AND name = ?"
    row = one(db, sql, source, name)
    return (row[0], Blob(*row[1:])) if row else None


def of_asset(db: Connection, space_id: str, key: str) -> list[tuple[str, bytes]]:
    sql = (
        "SELECT name, data FROM assets JOIN derived ON source = content WHERE space = ? AND key = ?"
    )
    return db.execute(sql, (space_id, key)).fetchall()


def insert(db: Connection, source: str, name: str, data: bytes, blob: Blob) -> bool:
    """False if another worker was first, or the source has been erased meanwhile."""
    sql = "INSERT INTO derived VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
    if not (_hold(db, source) and db.execute(sql, (source, name, *blob, data)).rowcount):
        return False
    if blob.name:
        blob_rows.adopt(db, blob.name)
    return True


def drop(db: Connection, source: str, blob: Blob) -> None:
    """Forget a value whose blob is damaged, so that it is made again."""
    _hold(db, source)
    db.execute("DELETE FROM derived WHERE source = ? AND blob = ?", (source, blob.name))
    blob_rows.erase(db, blob.name)


def find_file(db: Connection, source: str, name: str, account: str) -> bytes | None:
    sql = "SELECT data FROM provider_files WHERE source = ? AND name = ? AND account = ?"
    row = one(db, sql, source, name, account)
    return row[0] if row else None


def insert_file(db: Connection, source: str, name: str, account: str, data: bytes) -> None:
    """A copy that this one supersedes, or one of an erased source, is left pending removal."""
    exists = _hold(db, source)
    db.execute(
        "UPDATE provider_files SET source = NULL WHERE source = ? AND name = ? AND account = ?",
        (source, name, account),
    )
    row = (new_id(), source if exists else None, name, account, data)
    db.execute("INSERT INTO provider_files VALUES (?, ?, ?, ?, ?)", row)


def pending_files(db: Connection) -> list[tuple[str, bytes]]:
    return db.execute("SELECT id, data FROM provider_files WHERE source IS NULL").fetchall()


def forget_file(db: Connection, file_id: str) -> None:
    db.execute("DELETE FROM provider_files WHERE id = ?", (file_id,))
