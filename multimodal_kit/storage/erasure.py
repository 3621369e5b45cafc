"""The SQL of erasure. Rows go first; the caller then removes the blobs that they named."""

from dataclasses import dataclass, field

from multimodal_kit.storage.blobs import new_id
from multimodal_kit.storage.database import Connection
from multimodal_kit.storage.spaces import Space


@dataclass
class Erased:
    keys: int = 0
    spaces: list[str] = field(default_factory=list)
    """Those whose logs lost entries."""
    sources: list[str] = field(default_factory=list)
    blobs: list[str] = field(default_factory=list)


def erase_asset(db: Connection, space: Space, key: str) -> Erased:
    erased = Erased()
    _erase_key(db, space.id, key, erased)
    return erased


def erase_space(db: Connection, space: Space) -> Erased:
    erased = Erased()
    _erase_space(db, space.id, erased)
    return erased


def erase_owner(db: Connection, owner: str) -> Erased:
    erased = Erased()
    for (space,) in db.execute("SELECT id FROM spaces WHERE owner = ?", (owner,)).fetchall():
        _erase_space(db, space, erased)
    return erased


def _erase_space(db: Connection, space: str, erased: Erased) -> None:
    db.execute("DELETE FROM spaces WHERE id = ?", (space,))
    for (key,) in db.execute("SELECT key FROM assets WHERE space = ?", (space,)).fetchall():
        _erase_key(db, space, key, erased)
    for table in ("assets", "entries", "citations", "turns", "traces"):
        db.execute(f"DELETE FROM {table} WHERE space = ?", (space,))
    _erase_derived(db, space, erased)
    erased.spaces.append(space)


def _erase_key(db: Connection, space: str, key: str, erased: Erased) -> None:
    asset = "space = ? AND key = ?"
    row = db.execute(f"SELECT content FROM assets WHERE {asset}", (space, key)).fetchone()
    if not row or not (content := row[0]):
        return
    erased.keys += 1
    tombstone = "content = NULL, info = NULL, expires_at = NULL"
    db.execute(f"UPDATE assets SET {tombstone} WHERE {asset}", (space, key))
    _erase_summaries(db, space, key, erased)
    if not db.execute("SELECT 1 FROM assets WHERE content = ? LIMIT 1", (content,)).fetchone():
        db.execute("DELETE FROM contents WHERE id = ?", (content,))
        erased.blobs.append(content)
        _erase_derived(db, content, erased)


def _erase_summaries(db: Connection, asset_space: str, key: str, erased: Erased) -> None:
    """Each summary builds on the last, so later ones go too. Without its steps, trimming reruns."""
    sql = "SELECT space, min(seq) FROM citations WHERE asset_space = ? AND key = ? GROUP BY space"
    for space, seq in db.execute(sql, (asset_space, key)).fetchall():
        later = "space = ? AND seq >= ?"
        db.execute(
            f"DELETE FROM entries WHERE {later} AND kind IN ('summary', 'window')", (space, seq)
        )
        db.execute(f"DELETE FROM citations WHERE {later}", (space, seq))
        db.execute("UPDATE spaces SET revision = ? WHERE id = ?", (new_id(), space))
        erased.spaces.append(space)


def _erase_derived(db: Connection, source: str, erased: Erased) -> None:
    rows = db.execute("DELETE FROM derived WHERE source = ? RETURNING blob", (source,)).fetchall()
    erased.blobs += [blob for (blob,) in rows if blob]
    erased.sources.append(source)
    db.execute("UPDATE provider_files SET source = NULL WHERE source = ?", (source,))
