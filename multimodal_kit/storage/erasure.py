"""The SQL of erasure. Rows go first; the caller then removes the blobs that they named."""

from collections.abc import Sequence

from pydantic_core import from_json

from multimodal_kit.storage import blob_rows, lapsed_rows, log_rows
from multimodal_kit.storage.blobs import OWNER_DIGITS
from multimodal_kit.storage.database import Connection, one


class Erased:
    """One owner's erasure, within one transaction."""

    def __init__(self, db: Connection, owner_id: str) -> None:
        db.lock(owner_id)
        self.owner_id = owner_id
        self.keys = 0
        self.spaces: list[str] = []
        self.sources: list[str] = []


def erase_keys(db: Connection, space_id: str, keys: Sequence[str]) -> Erased:
    erased = Erased(db, space_id[:OWNER_DIGITS])
    _erase_keys(db, space_id, keys, erased)
    return erased


def erase_lapsed_keys(db: Connection, space_id: str) -> Erased:
    erased = Erased(db, space_id[:OWNER_DIGITS])
    _erase_keys(db, space_id, lapsed_rows.keys(db, space_id), erased)
    return erased


def erase_turn_media(db: Connection, space_id: str, holder: str) -> Erased:
    sql = "SELECT key FROM assets WHERE turn = ? AND space = ?"
    return erase_keys(db, space_id, [k for (k,) in db.execute(sql, (holder, space_id)).fetchall()])


def erase_space(db: Connection, space_id: str, idle_since: float | None = None) -> Erased:
    """With `idle_since`, a session that has been used since then, or is in use, is spared."""
    erased = Erased(db, space_id[:OWNER_DIGITS])
    lock = "UPDATE spaces SET queued = queued WHERE id = ? AND updated_at < ? AND held_until < ?"
    if idle_since is None or db.execute(lock, (space_id, idle_since, db.now())).rowcount:
        _erase_space(db, space_id, erased)
    return erased


def erase_owner(db: Connection, owner_id: str) -> Erased:
    erased = Erased(db, owner_id)
    sql = "SELECT id, name FROM spaces WHERE owner = ?"
    for space, name in db.execute(sql, (owner_id,)).fetchall():
        _erase_space(db, space, erased)
        if not name:  # other users' turns have seen this library, and its id holds its owner's
            for table in ("spaces", "traces"):
                db.execute(f"UPDATE {table} SET library = NULL WHERE library = ?", (space,))
    return erased


def _erase_space(db: Connection, space: str, erased: Erased) -> None:
    # First, because a turn's writes wait for this row, and are refused once it is gone.
    db.execute("DELETE FROM spaces WHERE id = ?", (space,))
    for table in ("entries", "citations", "waiters", "traces"):
        db.execute(f"DELETE FROM {table} WHERE space = ?", (space,))
    keys = db.execute("SELECT key FROM assets WHERE space = ?", (space,)).fetchall()
    _erase_keys(db, space, [key for (key,) in keys], erased)
    db.execute("DELETE FROM assets WHERE space = ?", (space,))
    _erase_derived(db, space, erased)
    erased.spaces.append(space)


def _erase_keys(db: Connection, space: str, keys: Sequence[str], erased: Erased) -> None:
    from multimodal_kit.storage.scrubbing import scrub_traces

    asset = "WHERE space = ? AND key = ? AND content IS NOT NULL"
    tombstone = "content = NULL, info = NULL, expires_at = NULL, turn = NULL"
    gone, names, since = set(), set(), db.now()
    for key in keys:
        if row := one(db, f"SELECT content, info, created_at FROM assets {asset}", space, key):
            db.execute(f"UPDATE assets SET {tombstone} {asset}", (space, key))
            _erase_summaries(db, space, key)
            _erase_unused(db, row[0], erased)
            gone.add(key)
            names.add(from_json(row[1]).get("filename") or key)
            since = min(since, row[2])
    if gone:
        erased.keys += len(gone)
        scrub_traces(db, space, gone, names, since)


def _erase_summaries(db: Connection, asset_space: str, key: str) -> None:
    sql = "SELECT space, min(seq) FROM citations WHERE asset_space = ? AND key = ? GROUP BY space"
    for space, seq in db.execute(sql, (asset_space, key)).fetchall():
        log_rows.drop_summaries(db, space, seq)


def _erase_unused(db: Connection, content: str, erased: Erased) -> None:
    if not one(db, "SELECT 1 FROM assets WHERE content = ? LIMIT 1", content):
        for (blob,) in db.execute(
            "DELETE FROM contents WHERE id = ? RETURNING blob", (content,)
        ).fetchall():
            blob_rows.erase(db, blob)
        _erase_derived(db, content, erased)


def _erase_derived(db: Connection, source: str, erased: Erased) -> None:
    rows = db.execute("DELETE FROM derived WHERE source = ? RETURNING blob", (source,)).fetchall()
    for (blob,) in rows:
        blob_rows.erase(db, blob)
    erased.sources.append(source)
    db.execute("UPDATE provider_files SET source = NULL WHERE source = ?", (source,))
