"""The tables. Whatever users wrote sits in opaque BLOB columns, which are never queried."""

from multimodal_kit.errors import StorageError
from multimodal_kit.storage.database import Connection

VERSION = 1

_TABLES = """
-- A session, or with an empty name a library. `revision` changes whenever entries are removed.
CREATE TABLE spaces (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, name TEXT NOT NULL, revision TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
    entries BIGINT NOT NULL DEFAULT 0, assets BIGINT NOT NULL DEFAULT 0,
    uploads BIGINT NOT NULL DEFAULT 0, results BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX spaces_by_owner ON spaces (owner);

CREATE TABLE entries (
    space TEXT NOT NULL, seq BIGINT NOT NULL, kind TEXT NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (space, seq)
);

-- The assets that a summary entry drew on.
CREATE TABLE citations (
    space TEXT NOT NULL, seq BIGINT NOT NULL, asset_space TEXT NOT NULL, key TEXT NOT NULL
);
CREATE INDEX citations_by_asset ON citations (asset_space, key);
CREATE INDEX citations_by_space ON citations (space);

-- Each session's queue. The lowest ticket holds the session.
CREATE TABLE turns (
    space TEXT NOT NULL, ticket BIGINT NOT NULL, holder TEXT NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (space, ticket)
);

-- Bytes, once for each owner. The id is the blob's name: random, so it is never reused.
CREATE TABLE contents (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, digest TEXT NOT NULL, size BIGINT NOT NULL,
    UNIQUE (owner, digest)
);

-- A row with no content is a tombstone.
CREATE TABLE assets (
    space TEXT NOT NULL, key TEXT NOT NULL, position BIGINT NOT NULL, content TEXT,
    expires_at DOUBLE PRECISION, info BLOB, PRIMARY KEY (space, key)
);
CREATE INDEX assets_by_content ON assets (content);

-- In these two tables `source` is the id of a content or a space, and a row goes with its source.
CREATE TABLE derived (
    source TEXT NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL, blob TEXT,
    PRIMARY KEY (source, name)
);
-- A provider's file whose source is gone waits here, with none, until the provider removes it.
CREATE TABLE provider_files (
    id TEXT PRIMARY KEY, source TEXT, name TEXT NOT NULL, account TEXT NOT NULL, data BLOB NOT NULL
);
CREATE INDEX provider_files_by_source ON provider_files (source);

CREATE TABLE traces (
    id TEXT PRIMARY KEY, space TEXT NOT NULL, owner TEXT NOT NULL, status TEXT NOT NULL,
    started_at DOUBLE PRECISION NOT NULL, data BLOB NOT NULL
);
CREATE INDEX traces_by_time ON traces (started_at);
CREATE INDEX traces_by_space ON traces (space, started_at)
"""


def ensure_schema(db: Connection) -> None:
    """Create the tables in an empty database, and refuse one from a later release."""
    db.execute("CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)")
    found = db.execute("SELECT value FROM settings WHERE name = 'version'").fetchone()
    if found is None:
        for statement in _TABLES.split(";\n"):
            db.execute(statement)
        db.execute("INSERT INTO settings VALUES ('version', ?)", (str(VERSION),))
    elif int(found[0]) > VERSION:
        raise StorageError(
            f"This store has format version {found[0]}, and this release reads up to {VERSION}. "
            "Upgrade multimodal-kit to open it."
        )
