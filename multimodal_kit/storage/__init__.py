"""SQL and blobs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from multimodal_kit.errors import ConfigurationError, redact
from multimodal_kit.storage.blobs import Blobs, FileBlobs, MemoryBlobs
from multimodal_kit.storage.database import Database
from multimodal_kit.storage.spaces import Space
from multimodal_kit.storage.sqlite import Sqlite

__all__ = ["Blobs", "Database", "Location", "Space", "open_storage"]

Location = str | os.PathLike[str]


def open_storage(
    url: Location | None, database: Location | None, options: Mapping[str, Any] | None
) -> tuple[Database, Blobs]:
    """Choose the back ends. Nothing is touched until first use."""
    if url is None:
        if database is not None:
            raise ConfigurationError(
                "A database needs a lasting place for media too: Store(url, database=...)."
            )
        return Sqlite(None), MemoryBlobs()
    place = os.fspath(url).removeprefix("file://")
    if "://" not in place:
        place = str(Path(place).expanduser().absolute())
        database = database or Path(place, "store.db")
    if database is None:
        raise ConfigurationError(
            f"{redact(place)} can hold media but not history. Pass database= as well."
        )
    return Sqlite(Path(database).absolute()), FileBlobs(place, options or {})
