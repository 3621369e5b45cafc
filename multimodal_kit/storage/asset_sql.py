"""The SQL for assets: their keys, their bytes, and what was made from them.

A key in a namespace names a content, which is one owner's copy of some bytes. So a file that is
added twice is stored once, and is never shared between users. A content's bytes are in a blob.
Renditions, extracted text and providers' uploads belong to the content, and are erased with it.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from multimodal_kit._value import new_id
from multimodal_kit.errors import AssetKeyError, MediaLimitError, StorageError
from multimodal_kit.limits import Limits
from multimodal_kit.storage.blobs import NAME_DIGITS, OWNER_DIGITS, Blob
from multimodal_kit.storage.namespaces import Namespace
from multimodal_kit.storage.sql import Connection, insert_row, marks, one

_IN_USE, _ERASED, _SWEPT = 0, 1, 2
IN_ITS_TURN = (
    "EXISTS (SELECT 1 FROM spaces s WHERE s.id = space AND s.holder = turn AND s.held_until >= ?)"
)
_LIVE = (
    "FROM assets JOIN contents c ON c.id = content WHERE space = ?"
    f" AND (expires_at IS NULL OR expires_at > ?) AND (turn IS NULL OR {IN_ITS_TURN})"
)
_BATCH = 500


class AssetRow(NamedTuple):
    content: str
    info: bytes
    location: bytes | None


class Content(NamedTuple):
    """Where some bytes are: in a blob, or at a location that is the application's own."""

    id: str
    blob: Blob
    location: bytes | None


class SweptError(StorageError):
    """A sweep took a new blob for an orphan and removed it before its row was written."""


# Keys.


def find(
    db: Connection, namespace: Namespace, names: Sequence[str]
) -> tuple[dict[str, AssetRow], dict[str, str]]:
    """The rows of the keys that are neither deleted nor expired, and the keys of the aliases."""
    rows, aliased = dict[str, AssetRow](), dict[str, str]()
    for start in range(0, len(names), _BATCH):
        batch = names[start : start + _BATCH]
        found = _select_live(
            db, "key, content, info, location", namespace, f"AND key IN ({marks(batch)})", *batch
        )
        rows |= {row[0]: AssetRow(*row[1:]) for row in found}
        if len(found) < len(batch):
            aliased |= aliases(db, namespace, [name for name in batch if name not in rows])
    return rows, aliased


def list_live(db: Connection, namespace: Namespace, rewound: bool = False) -> list[AssetRow]:
    """With `rewound`, also the assets that a rewind has removed from the conversation."""
    rest = f"{'' if rewound else 'AND rewound = 0'} ORDER BY position"
    return [AssetRow(*row) for row in _select_live(db, "content, info, location", namespace, rest)]


def live_keys(db: Connection, namespace: Namespace) -> list[str]:
    """The keys of `list_live`."""
    return [
        key for (key,) in _select_live(db, "key", namespace, "AND rewound = 0 ORDER BY position")
    ]


def locate(db: Connection, namespace: Namespace, key: str) -> Content | None:
    """Where a live key's bytes are."""
    rows = _select_live(db, "content, blob, size, sums, location", namespace, "AND key = ?", key)
    return Content(rows[0][0], Blob(*rows[0][1:4]), rows[0][4]) if rows else None


def _select_live(
    db: Connection, columns: str, namespace: Namespace, rest: str, *more: str
) -> list[Any]:
    now = db.now()
    return db.execute(
        f"SELECT {columns} {_LIVE} {rest}", (namespace.id, now, now, *more)
    ).fetchall()


def is_key(db: Connection, namespace: Namespace, key: str) -> bool:
    """Whether the key was ever given out here."""
    return bool(one(db, "SELECT 1 FROM assets WHERE space = ? AND key = ?", namespace.id, key))


def is_taken(db: Connection, namespace: Namespace, name: str) -> bool:
    """Whether it is a key or an alias."""
    return is_key(db, namespace, name) or bool(aliases(db, namespace, [name]))


def insert(
    db: Connection,
    namespace: Namespace,
    key: str,
    row: AssetRow,
    expires_at: float | None,
    turn: str | None,
) -> None:
    """Give out a key. With `turn`, it lasts only as long as that turn holds the session."""
    position, seq = _next_place(db, namespace)
    values = (namespace.id, key, position, seq, row.content, db.now(), expires_at, turn, row.info)
    columns = "space, key, position, seq, content, created_at, expires_at, turn, info"
    insert_row(db, "assets", columns, values)


def _next_place(db: Connection, namespace: Namespace) -> tuple[int, int]:
    """The position of a new key or alias in a claimed namespace, and the length of its log."""
    sql = "UPDATE spaces SET assets = assets + 1 WHERE id = ? RETURNING assets, entries"
    position, seq = one(db, sql, namespace.id)
    return position, seq


# Aliases.


def aliases(
    db: Connection, namespace: Namespace, names: Sequence[str] | None = None
) -> dict[str, str]:
    """The key that each of these aliases stands for now, or that every alias does."""
    only = "" if names is None else f"AND name IN ({marks(names)})"
    sql = f"SELECT name, key FROM aliases WHERE space = ? {only} ORDER BY position"
    return dict(db.execute(sql, (namespace.id, *(names or ()))).fetchall())


def set_alias(db: Connection, namespace: Namespace, name: str, key: str) -> None:
    """Point an alias of a claimed namespace at a key."""
    if is_key(db, namespace, name):
        raise AssetKeyError(
            f"{name!r} is a key, and keys never move, so it cannot be an alias. Choose another name."
        )
    position, seq = _next_place(db, namespace)
    row = namespace.id, name, key, position, seq
    insert_row(db, "aliases", "space, name, key, position, seq", row)
    bring_back(db, namespace, key, seq)


def bring_back(db: Connection, namespace: Namespace, key: str, seq: int) -> None:
    """List an asset again if a rewind has removed it, as if it had been added at `seq`."""
    sql = "UPDATE assets SET rewound = 0, seq = ? WHERE space = ? AND key = ? AND rewound = 1"
    db.execute(sql, (seq, namespace.id, key))


def drop_aliases_of(db: Connection, namespace_id: str, keys: Iterable[str]) -> None:
    """Move each alias of these keys back to what it stood for before, if anything."""
    for key in keys:
        db.execute("DELETE FROM aliases WHERE space = ? AND key = ?", (namespace_id, key))


# Contents, and the quota on them.


def adopt_content(
    db: Connection, owner_id: str, blob: Blob, digest: str, location: bytes | None
) -> Content:
    """Record new bytes, unless the owner has them already. Returns the content to use."""
    # With the owner mixed in, not even an encrypted store's rows show that two hold one file.
    fingerprint = sha256(f"{owner_id}{digest}".encode() + (location or b"")).hexdigest()
    sql = "SELECT id, blob, size, sums FROM contents WHERE owner = ? AND fingerprint = ?"
    if known := one(db, sql, owner_id, fingerprint):
        return Content(known[0], Blob(*known[1:]), location)
    content = Content(owner_id + new_id()[:24], blob, location)
    if blob.name:
        adopt(db, blob.name)
    row = (content.id, owner_id, fingerprint, *blob, location)
    insert_row(db, "contents", "id, owner, fingerprint, blob, size, sums, location", row)
    return content


def replace_blob(db: Connection, content: Content, name: str) -> bool:
    """Point a content at a new copy of its bytes. False if it was erased or mended meanwhile."""
    db.lock(content.id[:OWNER_DIGITS])
    # Writing the sums again seals them under the key that the new blob has.
    sql = "UPDATE contents SET blob = ?, sums = ? WHERE id = ? AND blob = ?"
    if not db.execute(sql, (name, content.blob.sums, content.id, content.blob.name)).rowcount:
        return False
    adopt(db, name)
    mark_erased(db, content.blob.name)
    return True


def held_by(db: Connection, owner_id: str) -> tuple[int, int]:
    """How many distinct files the store keeps for an owner, and their bytes."""
    sql = (
        "SELECT count(*), sum(size) FROM contents c WHERE owner = ? AND blob IS NOT NULL AND EXISTS"
        " (SELECT 1 FROM assets WHERE content = c.id AND (expires_at IS NULL OR expires_at > ?))"
    )
    files, size = one(db, sql, owner_id, db.now())
    return files, int(size or 0)


def check_quota(db: Connection, owner_id: str, limits: Limits) -> None:
    if limits.max_user_files is None and limits.max_user_bytes is None:
        return
    for unit, used in zip(("files", "bytes"), held_by(db, owner_id), strict=True):
        most = getattr(limits, f"max_user_{unit}")
        if most is not None and used > most:
            raise MediaLimitError(
                f"With this the user would have {used:,} {unit} stored, and the quota is {most:,}. "
                f"Delete some assets, or raise Limits.max_user_{unit}."
            )


# Blobs.


def adopt(db: Connection, name: str) -> None:
    """Record that a blob is in use. Call it in the transaction that first names the blob."""
    if not _insert_blob(db, name, _IN_USE):
        raise SweptError(
            "A sweep, or the deletion of its user, removed this file while it was being stored. "
            "Nothing was added; add it again."
        )


def orphans_among(db: Connection, names: Sequence[str]) -> list[str]:
    """The blobs among `names` that no row names.

    They are marked as swept, so that no writer can adopt them later and they are safe to remove.
    """
    by_id = {name[OWNER_DIGITS:]: name for name in sorted(names)}
    sql = f"SELECT id, state FROM blobs WHERE id IN ({marks(list(by_id))})"
    states = dict(db.execute(sql, list(by_id)).fetchall())
    return [
        name
        for id, name in by_id.items()
        if states.get(id) == _SWEPT or (id not in states and _insert_blob(db, name, _SWEPT))
    ]


def mark_erased(db: Connection, name: str | None, owner_id: str | None = None) -> None:
    """Mark a blob for removal along with those of `owner_id`, who is by default its own owner.

    Its row stays until the blob is gone, so that a removal that is cut short can be finished later.
    The two owners differ if a migration has moved the session, since a blob is never renamed. The
    row's id is then the blob's whole name.
    """
    if name:
        owner_id = owner_id or name[:OWNER_DIGITS]
        sql = f"UPDATE blobs SET state = {_ERASED}, owner = ?, id = ? WHERE id = ?"
        db.execute(sql, (owner_id, name.removeprefix(owner_id), name[OWNER_DIGITS:]))


def erased_blobs(db: Connection, owner_id: str | None) -> list[str]:
    """The blobs that are marked for removal: one owner's, or everyone's."""
    sql = f"SELECT owner, id FROM blobs WHERE state = {_ERASED}"
    rows = db.execute(f"{sql} AND owner = ?", (owner_id,)) if owner_id else db.execute(sql)
    return [id if len(id) == NAME_DIGITS else owner + id for owner, id in rows.fetchall()]


def forget_blobs(db: Connection, names: Sequence[str]) -> None:
    """Delete the rows of blobs that have been removed."""
    for name in sorted(names):
        db.execute("DELETE FROM blobs WHERE id IN (?, ?)", (name[OWNER_DIGITS:], name))


def _insert_blob(db: Connection, name: str, state: int) -> bool:
    """False if the blob has a row already.

    A swept blob's row is kept for good, so it leaves out the owner.
    """
    row = name[OWNER_DIGITS:], "" if state == _SWEPT else name[:OWNER_DIGITS], state
    sql = "INSERT INTO blobs (id, owner, state) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    return db.execute(sql, row).rowcount > 0


# What is derived from a content or a namespace.


def find_derived(db: Connection, source: str, name: str) -> tuple[bytes, Blob] | None:
    sql = "SELECT data, blob, size, sums FROM derived WHERE source = ? AND name = ?"
    row = one(db, sql, source, name)
    return (row[0], Blob(*row[1:])) if row else None


def derived_of_asset(db: Connection, namespace_id: str, key: str) -> list[tuple[str, bytes]]:
    sql = (
        "SELECT name, data FROM assets JOIN derived ON source = content WHERE space = ? AND key = ?"
    )
    return db.execute(sql, (namespace_id, key)).fetchall()


def insert_derived(db: Connection, source: str, name: str, data: bytes, blob: Blob) -> bool:
    """Store a derived value. False if another worker was first or the source has been erased."""
    sql = (
        "INSERT INTO derived (source, name, blob, size, sums, data) VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT DO NOTHING"
    )
    if not (_lock_source(db, source) and db.execute(sql, (source, name, *blob, data)).rowcount):
        return False
    if blob.name:
        adopt(db, blob.name)
    return True


def drop_derived(db: Connection, source: str, blob: Blob, name: str = "") -> None:
    """Forget a damaged value, so that it is made again. One that has no blob is found by `name`."""
    _lock_source(db, source)
    sql = "DELETE FROM derived WHERE source = ? AND (blob = ? OR (blob IS NULL AND name = ?))"
    db.execute(sql, (source, blob.name, name))
    mark_erased(db, blob.name)


def _lock_source(db: Connection, source: str) -> bool:
    """Keep the source from being erased until this transaction ends. False if it has been."""
    db.lock(source[:OWNER_DIGITS])
    sql = "SELECT 1 FROM contents WHERE id = ? UNION ALL SELECT 1 FROM spaces WHERE id = ?"
    return one(db, sql, source, source) is not None


# Copies at providers.


def find_file(db: Connection, source: str, name: str, account: str) -> bytes | None:
    sql = "SELECT data FROM provider_files WHERE source = ? AND name = ? AND account = ?"
    row = one(db, sql, source, name, account)
    return row[0] if row else None


def insert_file(db: Connection, source: str, name: str, account: str, data: bytes) -> None:
    """Record a provider's copy of a file.

    An earlier copy, or this one if its source has been erased, is left with no source. That marks
    it for removal at the provider.
    """
    exists = _lock_source(db, source)
    db.execute(
        "UPDATE provider_files SET source = NULL WHERE source = ? AND name = ? AND account = ?",
        (source, name, account),
    )
    row = (new_id(), source if exists else None, name, account, data)
    insert_row(db, "provider_files", "id, source, name, account, data", row)


def pending_files(db: Connection) -> list[tuple[str, bytes]]:
    """The copies that have yet to be removed at their providers."""
    return db.execute("SELECT id, data FROM provider_files WHERE source IS NULL").fetchall()


def forget_file(db: Connection, file_id: str) -> None:
    db.execute("DELETE FROM provider_files WHERE id = ?", (file_id,))
