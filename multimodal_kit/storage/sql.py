"""What the SQL is written against: one transaction, the same on every database.

SQLite, PostgreSQL and the encrypting wrapper around either all provide `Connection`. That is why no
statement needs to know which database it runs on, or whether the store is encrypted.
"""

from collections.abc import Sequence
from typing import Any, Protocol


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """One open transaction.

    An encrypted store encrypts every `str` and `bytes` parameter. So a statement may compare text
    only for equality, and must pass text as a parameter and never as a literal.
    """

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Cursor:
        """Run one statement, with `?` for each parameter."""

    def now(self) -> float:
        """The database's clock, which all machines share."""

    def lock(self, owner_id: str) -> None:
        """Wait for other transactions that change this owner's files, and keep them out until this
        one ends.

        To avoid deadlocks, call it before locking any row.
        """

    def allow_pauses(self) -> None:
        """Tell the database that this transaction will wait for other work, so that it is not ended
        as a stalled one.
        """

    def note_erasure(self, owner_id: str, of_all: bool) -> None:
        """Record that some or all of an owner's sessions were erased, for `Database.scrub`."""


def marks(values: Sequence[object]) -> str:
    """The placeholders for `IN (...)` or `VALUES (...)`."""
    return ",".join("?" * len(values))


def one(db: Connection, sql: str, *parameters: Any) -> Any:
    """Run a statement, and return its first row or `None`."""
    rows = db.execute(sql, parameters).fetchall()
    return rows[0] if rows else None


def insert_row(db: Connection, table: str, columns: str, values: Sequence[Any]) -> None:
    """Columns are always named, because a migration may leave them in another order."""
    db.execute(f"INSERT INTO {table} ({columns}) VALUES ({marks(values)})", values)
