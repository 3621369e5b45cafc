"""Spaces: a session or a library, each with its own keys."""

import hashlib
import time
from dataclasses import dataclass
from functools import cached_property

from multimodal_kit.errors import ConfigurationError, SessionBusyError
from multimodal_kit.storage.blobs import new_id
from multimodal_kit.storage.database import Connection

_MAX_NAME = 512


def checked_name(value: str, what: str) -> str:
    """An id that every database stores as it is."""
    if not isinstance(value, str):
        raise TypeError(f"A {what} is a str, not {type(value).__name__}: pass str(value).")
    if (
        not 0 < len(value) <= _MAX_NAME
        or "\0" in value
        or value.encode(errors="replace").decode() != value
    ):
        raise ConfigurationError(
            f"A {what} needs 1 to {_MAX_NAME} characters of valid text with no NUL: {value[:40]!r}"
        )
    return value


@dataclass(frozen=True)
class Space:
    owner: str
    name: str
    """A session's id; empty for the owner's library."""

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(f"{self.owner}\0{self.name}".encode()).hexdigest()[:32]


def claim(db: Connection, space: Space, holder: str | None = None) -> None:
    """Begin a write: create and lock the space's row, and check that `holder` still has its turn."""
    now = time.time()
    db.execute(
        "INSERT INTO spaces (id, owner, name, revision, created_at, updated_at)"
        " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET updated_at = excluded.updated_at",
        (space.id, space.owner, space.name, new_id(), now, now),
    )
    held = "SELECT 1 FROM turns WHERE space = ? AND holder = ?"
    if holder and not db.execute(held, (space.id, holder)).fetchone():
        raise SessionBusyError(
            f"This turn lost the session {space.name!r}: it was deleted, or the process stalled for "
            "longer than Limits.turn_lease. Nothing more was written; run the turn again."
        )


def advance(db: Connection, space: Space, counter: str, by: int = 1) -> int:
    """Add to one of a claimed space's counters and return its new value."""
    sql = f"UPDATE spaces SET {counter} = {counter} + ? WHERE id = ? RETURNING {counter}"
    return int(db.execute(sql, (by, space.id)).fetchall()[0][0])
