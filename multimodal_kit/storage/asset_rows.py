"""The SQL of keys and the contents that they name."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from multimodal_kit.errors import MediaLimitError
from multimodal_kit.limits import Limits
from multimodal_kit.storage import blob_rows
from multimodal_kit.storage.blobs import OWNER_DIGITS, Blob, new_id
from multimodal_kit.storage.database import Connection, marks, one
from multimodal_kit.storage.spaces import Space, advance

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
    id: str
    blob: Blob
    location: bytes | None


def _live(db: Connection, columns: str, space: Space, rest: str, *more: str) -> list[Any]:
    now = db.now()
    return db.execute(f"SELECT {columns} {_LIVE} {rest}", (space.id, now, now, *more)).fetchall()


def find(db: Connection, space: Space, keys: Sequence[str]) -> list[AssetRow]:
    """The rows of those keys that are neither deleted nor expired."""
    rows = []
    for start in range(0, len(keys), _BATCH):
        batch = keys[start : start + _BATCH]
        rows += _live(db, "content, info, location", space, f"AND key IN ({marks(batch)})", *batch)
    return [AssetRow(*row) for row in rows]


def list_live(db: Connection, space: Space) -> list[AssetRow]:
    rows = _live(db, "content, info, location", space, "ORDER BY position")
    return [AssetRow(*row) for row in rows]


def locate(db: Connection, space: Space, key: str) -> Content | None:
    """Where a live key's bytes are."""
    rows = _live(db, "content, blob, size, sums, location", space, "AND key = ?", key)
    return Content(rows[0][0], Blob(*rows[0][1:4]), rows[0][4]) if rows else None


def is_taken(db: Connection, space: Space, key: str) -> bool:
    """Whether the key was ever given out here."""
    return one(db, "SELECT 1 FROM assets WHERE space = ? AND key = ?", space.id, key) is not None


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
        blob_rows.adopt(db, blob.name)
    row = (content.id, owner_id, fingerprint, *blob, location)
    db.execute("INSERT INTO contents VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    return content


def replace_blob(db: Connection, content: Content, name: str) -> bool:
    """Give a content a new copy of its bytes. False if it has been erased or mended meanwhile."""
    db.lock(content.id[:OWNER_DIGITS])
    # Writing the sums again seals them under the key that the new blob has.
    sql = "UPDATE contents SET blob = ?, sums = ? WHERE id = ? AND blob = ?"
    if not db.execute(sql, (name, content.blob.sums, content.id, content.blob.name)).rowcount:
        return False
    blob_rows.adopt(db, name)
    blob_rows.erase(db, content.blob.name)
    return True


def insert(
    db: Connection,
    space: Space,
    key: str,
    row: AssetRow,
    expires_at: float | None,
    turn: str | None,
) -> None:
    position = advance(db, space, "assets")
    values = (space.id, key, position, row.content, db.now(), expires_at, turn, row.info)
    db.execute("INSERT INTO assets VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)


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
