"""Where a store keeps things: rows in an SQL database, and the bytes of files as blobs.

`schema` has the tables. The `*_sql` modules and `erasure` hold the statements, written once for
SQLite and PostgreSQL as plain functions of a `Connection`, and a `Database` runs each such function
as one transaction. A blob is written in full before the row that names it commits, so a crash can
leave a spare blob but never a key without its bytes.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError, redact
from multimodal_kit.limits import Limits
from multimodal_kit.storage.blobs import Blobs, MemoryBlobs
from multimodal_kit.storage.database import Database
from multimodal_kit.storage.namespaces import Namespace
from multimodal_kit.storage.sqlite import SqliteFile, SqliteInMemory

__all__ = ["Blobs", "Database", "EncryptionKey", "Location", "Namespace", "open_storage"]

Location = str | os.PathLike[str]
EncryptionKey = bytes | str | Sequence[bytes | str]
"""32 bytes, or 64 hexadecimal digits. While a key is being rotated, a list: the new and the old."""


def open_storage(
    url: Location | None,
    database: Location | None,
    options: Mapping[str, Any],
    encryption_key: EncryptionKey | None,
    limits: Limits,
) -> tuple[Database, Blobs]:
    """Choose the database and the blob store for a `Store`'s arguments.

    Nothing is opened until first use.
    """
    keys = []
    if encryption_key is not None:
        from multimodal_kit.storage.encryption import checked_keys

        keys = checked_keys(encryption_key)
    if url is None:
        if database is not None:
            raise ConfigurationError(
                "A database needs a lasting place for media too: Store(url, database=...)."
            )
        return SqliteInMemory(), MemoryBlobs()

    from multimodal_kit.storage.file_blobs import FileBlobs
    from multimodal_kit.storage.filesystems import Bucket, Folder, local_path

    if _is_postgres(url) or not os.fspath(url):
        raise ConfigurationError(
            "The first argument is the place for media, such as './data' or 's3://bucket/app'. "
            "A connection string goes in database=."
        )
    if folder := local_path(url):
        db = _database(database or folder / "store.db", keys, limits)
        return db, FileBlobs(Folder(folder, limits.storage_wait), db)
    if database is None:
        raise ConfigurationError(
            f"{redact(os.fspath(url))} can hold media but not history. Pass database= as well."
        )
    db = _database(database, keys, limits)
    return db, FileBlobs(Bucket(os.fspath(url), options, limits.storage_wait), db)


def _is_postgres(location: Location) -> bool:
    pattern = r"\s*(postgres(ql)?(\+\w+)?://|(host|hostaddr|port|dbname|user|password|service) *=)"
    return isinstance(location, str) and re.match(pattern, location) is not None


def _database(location: Location, keys: Sequence[bytes], limits: Limits) -> Database:
    if _is_postgres(location):
        with needs_extra("postgres", "A store on PostgreSQL"):
            from multimodal_kit.storage.postgres import Postgres
        return Postgres(os.fspath(location), keys, limits)
    if "://" in os.fspath(location):
        raise ConfigurationError("database= takes a postgresql:// URL or an SQLite file's path.")
    return SqliteFile(Path(location).expanduser().absolute(), keys, limits)
