"""Going through whole tables, to check a store or to copy it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from multimodal_kit.errors import ConfigurationError, DamagedMediaError
from multimodal_kit.storage.blobs import Blob, Blobs
from multimodal_kit.storage.database import Connection, Database, marks, one

# Each table's primary key, which its first columns are. Queues of turns are not worth keeping.
_KEYS = {
    "spaces": ["id"],
    "entries": ["space", "seq"],
    "citations": ["asset_space", "key", "space", "seq"],
    "blobs": ["id"],
    "contents": ["id"],
    "assets": ["space", "key"],
    "derived": ["source", "name"],
    "provider_files": ["id"],
    "traces": ["id"],
}
_BLOB_COLUMNS = {"contents": slice(3, 6), "derived": slice(2, 5)}
_BATCH = 200


def rows_after(db: Connection, table: str, last: Sequence[Any] | None) -> list[Any]:
    """The next batch of a table's rows, after the row `last`."""
    key = ", ".join(_KEYS[table])
    start = last[: len(_KEYS[table])] if last else ()
    where = f"WHERE ({key}) > ({marks(start)})" if start else ""
    sql = f"SELECT * FROM {table} {where} ORDER BY {key} LIMIT {_BATCH}"
    return db.execute(sql, start).fetchall()


def copy_store(
    source: tuple[Database, Blobs], target: tuple[Database, Blobs]
) -> tuple[int, list[str]]:
    """Copy one moment of a store, all or nothing. It blocks.

    Returns the number of rows, and the contents whose bytes were missing or had changed.
    """
    if source[0].identity().id == target[0].identity().id != "memory" or source == target:
        raise ConfigurationError("A store cannot be copied onto itself.")

    def copy(old: Connection, new: Connection) -> tuple[int, list[str]]:
        if one(new, "SELECT 1 FROM spaces LIMIT 1"):
            raise ConfigurationError("The target already holds sessions. Copy to an empty store.")
        old.allow_pauses()
        new.allow_pauses()
        count, damaged = 0, list[str]()
        for table in _KEYS:
            last = None
            while rows := rows_after(old, table, last):
                count, last = count + len(rows), rows[-1]
                if table in _BLOB_COLUMNS:
                    rows = [_with_blob(table, row, source[1], target[1], damaged) for row in rows]
                values = ", ".join([f"({marks(last)})"] * len(rows))
                new.execute(f"INSERT INTO {table} VALUES {values}", [v for r in rows for v in r])
        new.execute("UPDATE spaces SET holder = NULL, held_until = 0 WHERE holder IS NOT NULL")
        return count, damaged

    with source[0].apart() as db:
        return db.transact(lambda old: target[0].transact(partial(copy, old), True), False)


def _with_blob(
    table: str, row: Sequence[Any], source: Blobs, target: Blobs, damaged: list[str]
) -> list[Any]:
    """Copy the blob that a row names, and return the row for the target."""
    copied, columns = list(row), _BLOB_COLUMNS[table]
    blob = Blob(*row[columns])
    try:
        if blob.name:
            with source.open(blob, "a file") as file:
                copied[columns] = target.put(blob.name, file, blob.size)[0]
    except DamagedMediaError:
        if table == "contents":  # what is derived will be made again
            damaged.append(row[0])
    return copied
