"""Reading whole tables in batches, in order to check a store or to copy it.

A copy goes row by row through both stores' own connections, so it can move between SQLite and
PostgreSQL and add or change encryption on the way. Columns are always named, since a store that was
migrated may have them in another order than a new one.
"""

import sqlite3
from collections import namedtuple
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

from multimodal_kit.errors import ConfigurationError, DamagedMediaError
from multimodal_kit.storage.blobs import Blob, Blobs
from multimodal_kit.storage.database import Database
from multimodal_kit.storage.schema import TABLES
from multimodal_kit.storage.sql import Connection, marks, one

_BATCH = 200


class _Table(NamedTuple):
    columns: list[str]
    primary_key: list[str]
    row_type: Any


@cache
def _tables() -> dict[str, _Table]:
    """The tables that are worth copying, as SQLite reads the schema. Queues of turns are not."""
    tables = {}
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(TABLES)
        listing = "SELECT name FROM sqlite_master WHERE type = 'table' AND name <> 'waiters'"
        for (table,) in db.execute(listing).fetchall():
            places = dict(db.execute("SELECT name, pk FROM pragma_table_info(?)", (table,)))
            key = sorted(filter(places.get, places), key=places.__getitem__)
            tables[table] = _Table(list(places), key, namedtuple("Row", places))
    return tables


def rows_after(db: Connection, table: str, last: Any | None) -> list[Any]:
    """The next batch of a table's rows after the row `last`, each as a named tuple."""
    columns, key, row_type = _tables()[table]
    order = ", ".join(key)
    start = [getattr(last, column) for column in key] if last else []
    where = f"WHERE ({order}) > ({marks(start)})" if start else ""
    sql = f"SELECT {', '.join(columns)} FROM {table} {where} ORDER BY {order} LIMIT {_BATCH}"
    return [row_type(*row) for row in db.execute(sql, start).fetchall()]


def copy_store(
    source: tuple[Database, Blobs], target: tuple[Database, Blobs]
) -> tuple[int, list[str]]:
    """Copy one moment of a store, all or nothing. It blocks.

    Returns the number of rows, and the ids of the contents whose bytes were missing or had changed.
    """
    if source[0].identity().id == target[0].identity().id != "memory" or source == target:
        raise ConfigurationError("A store cannot be copied onto itself.")
    damaged: list[str] = []

    def with_blob_copied(table: str, row: Any) -> Any:
        if not row.blob:
            return row
        try:
            with source[1].open(Blob(row.blob, row.size, row.sums), "a file") as file:
                copied, _ = target[1].put(row.blob, file, row.size)
        except DamagedMediaError:
            if table == "contents":  # a derived value will be made again
                damaged.append(row.id)
            return row
        return row._replace(sums=copied.sums)  # a store in memory has no checksums

    def copy(old: Connection, new: Connection) -> int:
        if one(new, "SELECT 1 FROM spaces LIMIT 1"):
            raise ConfigurationError("The target already holds sessions. Copy to an empty store.")
        old.allow_pauses()
        new.allow_pauses()
        damaged.clear()  # the transaction may be on its second try
        count = 0
        for table, (columns, _, _) in _tables().items():
            last = None
            while rows := rows_after(old, table, last):
                count, last = count + len(rows), rows[-1]
                if "blob" in columns:
                    rows = [with_blob_copied(table, row) for row in rows]
                places = ", ".join([f"({marks(columns)})"] * len(rows))
                sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES {places}"
                new.execute(sql, [value for row in rows for value in row])
        new.execute("UPDATE spaces SET holder = NULL, held_until = 0 WHERE holder IS NOT NULL")
        return count

    with source[0].for_long_read() as db:
        count = db.transact(lambda old: target[0].transact(partial(copy, old), True), False)
    return count, damaged
