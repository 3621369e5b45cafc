"""The SQL of what is to become of each blob."""

from collections.abc import Sequence

from multimodal_kit.errors import StorageError
from multimodal_kit.storage.blobs import OWNER_DIGITS
from multimodal_kit.storage.database import Connection, marks

_IN_USE, _ERASED, _SWEPT = 0, 1, 2


class SweptError(StorageError):
    """A blob was taken for an orphan before its row could be written."""


def _insert(db: Connection, name: str, state: int) -> bool:
    """A swept blob's row is kept for good, so it does not say whose the blob was."""
    row = name[OWNER_DIGITS:], "" if state == _SWEPT else name[:OWNER_DIGITS], state
    return db.execute("INSERT INTO blobs VALUES (?, ?, ?) ON CONFLICT DO NOTHING", row).rowcount > 0


def adopt(db: Connection, name: str) -> None:
    """Do this in the transaction that first names the blob."""
    if not _insert(db, name, _IN_USE):
        raise SweptError(
            "A sweep, or the deletion of its user, removed this file while it was being stored. "
            "Nothing was added; add it again."
        )


def orphans_among(db: Connection, names: Sequence[str]) -> list[str]:
    """Those that no row names. From now on none can, so they are safe to remove."""
    by_id = {name[OWNER_DIGITS:]: name for name in sorted(names)}
    sql = f"SELECT id, state FROM blobs WHERE id IN ({marks(list(by_id))})"
    states = dict(db.execute(sql, list(by_id)).fetchall())
    return [
        name
        for id, name in by_id.items()
        if states.get(id) == _SWEPT or (id not in states and _insert(db, name, _SWEPT))
    ]


def erase(db: Connection, name: str | None) -> None:
    """The row stays until the blob is gone, so that a removal that is cut short can be finished."""
    if name:
        db.execute(f"UPDATE blobs SET state = {_ERASED} WHERE id = ?", (name[OWNER_DIGITS:],))


def erased(db: Connection, owner_id: str | None) -> list[str]:
    sql = f"SELECT owner, id FROM blobs WHERE state = {_ERASED}"
    rows = db.execute(f"{sql} AND owner = ?", (owner_id,)) if owner_id else db.execute(sql)
    return [owner + id for owner, id in rows.fetchall()]


def forget(db: Connection, names: Sequence[str]) -> None:
    for name in sorted(names):
        db.execute("DELETE FROM blobs WHERE id = ?", (name[OWNER_DIGITS:],))
