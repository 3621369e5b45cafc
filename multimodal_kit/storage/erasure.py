"""The SQL that erases assets, sessions and users, on request or when they expire.

Erasing a key also erases whatever could reveal its file: renditions, summaries that drew on it, and
the text of traces that mention it. The key's row stays as a tombstone, so that it is never given
out again. Only rows are changed here; the caller then removes the blobs that were marked.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from multimodal_kit.storage import asset_sql, session_sql, trace_sql
from multimodal_kit.storage.asset_sql import IN_ITS_TURN
from multimodal_kit.storage.blobs import OWNER_DIGITS
from multimodal_kit.storage.sql import Connection, marks, one


class Erased:
    """What one transaction has erased for one owner, so that the caller can empty its caches.

    Making one takes that owner's lock.
    """

    def __init__(self, db: Connection, owner_id: str) -> None:
        db.lock(owner_id)
        self.owner_id = owner_id
        self.keys = 0
        self.namespaces: list[str] = []
        self.sources: list[str] = []
        self.forks: list[str] = []
        """The names of the related sessions that still hold some of it."""


def erase_keys(db: Connection, namespace_id: str, keys: Sequence[str]) -> Erased:
    erased = Erased(db, namespace_id[:OWNER_DIGITS])
    erased.forks = _forks_holding(db, namespace_id, keys, None)
    _erase_keys(db, namespace_id, keys, erased)
    return erased


def erase_turn_media(db: Connection, namespace_id: str, holder: str) -> Erased:
    """Erase the assets that were to last only for the turn `holder`."""
    erased = Erased(db, namespace_id[:OWNER_DIGITS])
    sql = "SELECT key FROM assets WHERE turn = ? AND space = ?"
    keys = [key for (key,) in db.execute(sql, (holder, namespace_id)).fetchall()]
    _erase_lapsed(db, namespace_id, keys, erased)
    return erased


_END_OF_LOG = 2**31 - 1


def erase_from(
    db: Connection, namespace_id: str, seq: int, keys: Sequence[str], end: int = _END_OF_LOG
) -> Erased:
    """Erase the entries from `seq` up to `end`, with these assets and the search vectors."""
    erased = Erased(db, namespace_id[:OWNER_DIGITS])
    erased.forks = _forks_holding(db, namespace_id, keys, seq, end)
    later, kept = "space = ? AND seq >= ? AND seq < ?", session_sql.OUTLAST_REWINDS
    sql = f"DELETE FROM entries WHERE {later} AND kind NOT IN ({marks(kept)})"
    db.execute(sql, (namespace_id, seq, end, *kept))
    db.execute(f"DELETE FROM citations WHERE {later}", (namespace_id, seq, end))
    _erase_keys(db, namespace_id, keys, erased)
    _erase_derived(db, namespace_id, erased)
    return erased


def erase_namespace(db: Connection, namespace_id: str, idle_since: float | None = None) -> Erased:
    """Erase a session or a library.

    With `idle_since`, a session is spared if it is in use or has been used since that time.
    """
    erased = Erased(db, namespace_id[:OWNER_DIGITS])
    lock = "UPDATE spaces SET queued = queued WHERE id = ? AND updated_at < ? AND held_until < ?"
    if idle_since is None or db.execute(lock, (namespace_id, idle_since, db.now())).rowcount:
        erased.forks = _forks_holding(db, namespace_id, None, 0)
        _erase_namespace(db, namespace_id, erased)
    return erased


def erase_owner(db: Connection, owner_id: str) -> Erased:
    """Erase all of an owner's sessions, and their library."""
    erased = Erased(db, owner_id)
    sql = "SELECT id, name FROM spaces WHERE owner = ?"
    for namespace, name in db.execute(sql, (owner_id,)).fetchall():
        _erase_namespace(db, namespace, erased)
        if not name:  # other users' turns have seen this library, and its id holds its owner's
            for table in ("spaces", "traces"):
                db.execute(f"UPDATE {table} SET library = NULL WHERE library = ?", (namespace,))
    db.note_erasure(owner_id, of_all=True)
    return erased


def _erase_namespace(db: Connection, namespace: str, erased: Erased) -> None:
    # First, because a turn's writes wait for this row, and are refused once it is gone.
    db.execute("DELETE FROM spaces WHERE id = ?", (namespace,))
    for table in ("entries", "citations", "waiters", "traces", "aliases"):
        db.execute(f"DELETE FROM {table} WHERE space = ?", (namespace,))
    keys = db.execute("SELECT key FROM assets WHERE space = ?", (namespace,)).fetchall()
    _erase_keys(db, namespace, [key for (key,) in keys], erased)
    db.execute("DELETE FROM assets WHERE space = ?", (namespace,))
    _erase_derived(db, namespace, erased)
    erased.namespaces.append(namespace)
    db.note_erasure(erased.owner_id, of_all=False)


def _erase_keys(db: Connection, namespace: str, keys: Sequence[str], erased: Erased) -> None:
    asset = "WHERE space = ? AND key = ? AND content IS NOT NULL"
    tombstone = "content = NULL, info = NULL, expires_at = NULL, turn = NULL"
    gone, names, since = set(), set(), db.now()
    for key in keys:
        if row := one(db, f"SELECT content, created_at FROM assets {asset}", namespace, key):
            names.add(_fields(db, namespace, key).get("filename") or key)
            db.execute(f"UPDATE assets SET {tombstone} {asset}", (namespace, key))
            _erase_summaries(db, namespace, key)
            _erase_unused(db, row[0], erased)
            gone.add(key)
            since = min(since, row[1])
    if gone:
        erased.keys += len(gone)
        trace_sql.scrub_traces(db, namespace, gone, names, since)


def _erase_lapsed(db: Connection, namespace: str, keys: Sequence[str], erased: Erased) -> None:
    """`_erase_keys`, but an upload whose message was never stored leaves no tombstone or alias."""
    sql = "SELECT 1 FROM assets WHERE space = ? AND key = ? AND turn IS NOT NULL"
    of_a_turn = {key: _fields(db, namespace, key) for key in keys if one(db, sql, namespace, key)}
    _erase_keys(db, namespace, keys, erased)
    for key, fields in of_a_turn.items():
        if fields.get("this_turn_only") is False:
            db.execute("DELETE FROM assets WHERE space = ? AND key = ?", (namespace, key))
            asset_sql.drop_aliases_of(db, namespace, [key])


def _fields(db: Connection, namespace: str, key: str) -> dict[str, Any]:
    """Of an asset's description. One that is damaged must not prevent its erasure."""
    sql = "SELECT info FROM assets WHERE space = ? AND key = ?"
    with suppress(ValueError, TypeError):
        return dict(from_json(one(db, sql, namespace, key)[0]))
    return {}


def _forks_holding(
    db: Connection,
    namespace: str,
    keys: Sequence[str] | None,
    seq: int | None,
    end: int = _END_OF_LOG,
) -> list[str]:
    """The sessions of this one's family that have one of its files, or a message from `seq` to `end`.

    `keys` limits the files. A fork holds a prefix of its source, so one message decides.
    """
    sql = (
        "SELECT f.id, f.name FROM spaces s JOIN spaces f ON f.owner = s.owner"
        " AND f.family = s.family AND f.id <> s.id WHERE s.id = ? ORDER BY f.created_at"
    )
    if not (family := db.execute(sql, (namespace,)).fetchall()):
        return []
    sql = "SELECT seq, data FROM entries WHERE space = ? AND seq >= ? AND kind = ? ORDER BY seq LIMIT 1"
    shared = (
        "SELECT a.key FROM assets a JOIN assets b ON b.content = a.content"
        " WHERE a.space = ? AND b.space = ?"
    )

    def holds(fork: str) -> bool:
        theirs = seq is not None and one(db, sql, fork, seq, "message")
        if theirs and theirs[0] < end and one(db, sql, namespace, theirs[0], "message") == theirs:
            return True
        files = {key for (key,) in db.execute(shared, (namespace, fork)).fetchall()}
        return bool(files if keys is None else files.intersection(keys))

    return [name for fork, name in family if holds(fork)]


def _erase_summaries(db: Connection, asset_space: str, key: str) -> None:
    sql = "SELECT space, min(seq) FROM citations WHERE asset_space = ? AND key = ? GROUP BY space"
    for namespace, seq in db.execute(sql, (asset_space, key)).fetchall():
        session_sql.drop_summaries(db, namespace, seq)


def _erase_unused(db: Connection, content: str, erased: Erased) -> None:
    """Erase a content and what was derived from it, unless another key still names it."""
    if content[:OWNER_DIGITS] != erased.owner_id:  # a migration gave its session to another owner
        db.lock(content[:OWNER_DIGITS])
    if not one(db, "SELECT 1 FROM assets WHERE content = ? LIMIT 1", content):
        for (blob,) in db.execute(
            "DELETE FROM contents WHERE id = ? RETURNING blob", (content,)
        ).fetchall():
            asset_sql.mark_erased(db, blob, erased.owner_id)
        _erase_derived(db, content, erased)


def _erase_derived(db: Connection, source: str, erased: Erased) -> None:
    rows = db.execute("DELETE FROM derived WHERE source = ? RETURNING blob", (source,)).fetchall()
    for (blob,) in rows:
        asset_sql.mark_erased(db, blob, erased.owner_id)
    erased.sources.append(source)
    db.execute("UPDATE provider_files SET source = NULL WHERE source = ?", (source,))


# Expiry.

# A key has expired, or its turn died before it could erase it.
_EXPIRED = ("expires_at <= ?", f"turn IS NOT NULL AND NOT {IN_ITS_TURN}")


def namespaces_with_expired_keys(db: Connection, most: int) -> list[str]:
    """The namespaces of a batch of expired keys. One may be listed more than once."""
    queries = [f"SELECT space FROM assets WHERE {test} LIMIT ?" for test in _EXPIRED]
    return [id for sql in queries for (id,) in db.execute(sql, (db.now(), most)).fetchall()]


def erase_lapsed_keys(db: Connection, namespace_id: str) -> Erased:
    erased = Erased(db, namespace_id[:OWNER_DIGITS])
    _erase_lapsed(db, namespace_id, _expired_keys(db, namespace_id), erased)
    return erased


def _expired_keys(db: Connection, namespace_id: str) -> list[str]:
    sql = f"SELECT key FROM assets WHERE space = ? AND ({' OR '.join(_EXPIRED)})"
    return [key for (key,) in db.execute(sql, (namespace_id, db.now(), db.now())).fetchall()]


def idle_sessions(db: Connection, age: float, most: int) -> tuple[list[str], float]:
    """Up to `most` sessions that have been idle for `age` seconds, and the cut-off time."""
    now = db.now()
    sql = "SELECT id FROM spaces WHERE updated_at < ? AND held_until < ? AND name <> ? LIMIT ?"
    return [id for (id,) in db.execute(sql, (now - age, now, "", most)).fetchall()], now - age


def delete_old_traces(db: Connection, age: float, most: int) -> int:
    sql = "DELETE FROM traces WHERE id IN (SELECT id FROM traces WHERE ended_at < ? LIMIT ?)"
    return db.execute(sql, (db.now() - age, most)).rowcount
