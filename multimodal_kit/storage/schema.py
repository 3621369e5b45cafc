"""The tables, and how a store is created or brought up to the current format when it opens.

A store records its format version in `settings`, the one table that is never encrypted. Names of
tables and columns are part of that format: to change one, add a step to `MIGRATIONS`.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from multimodal_kit._value import new_id
from multimodal_kit.errors import ConfigurationError, StorageError
from multimodal_kit.storage import trace_sql
from multimodal_kit.storage.namespaces import NO_USER, Namespace, job_owner, set_first_words
from multimodal_kit.storage.sql import Connection, one
from multimodal_kit.tracing.spans import load_trace

if TYPE_CHECKING:
    from multimodal_kit.storage.encryption import Keyring

# A namespace is a `space` in the SQL. `space` and `library` hold namespaces' ids, and `owner` always
# holds the hashed id of an owner.
_ALIASES = """CREATE TABLE aliases (
    space TEXT NOT NULL, name TEXT NOT NULL, position BIGINT NOT NULL, key TEXT NOT NULL,
    seq BIGINT NOT NULL, PRIMARY KEY (space, name, position)
)"""
TABLES = f"""
-- A session, or a library if its name is empty. `revision` changes whenever entries are removed.
-- `holder` is the turn that holds it, `queued` says that others may be waiting, and `tainted`
-- that an asset was erased under that turn. `turns` to `nanodollars` sum up its turns, for listing.
-- `first_words` is the default title. A session and all that were forked from it share a `family`.
CREATE TABLE spaces (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, owner_name TEXT NOT NULL, name TEXT NOT NULL,
    revision TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
    entries BIGINT NOT NULL DEFAULT 0, assets BIGINT NOT NULL DEFAULT 0,
    uploads BIGINT NOT NULL DEFAULT 0, results BIGINT NOT NULL DEFAULT 0,
    holder TEXT, held_until DOUBLE PRECISION NOT NULL DEFAULT 0, library TEXT,
    queued INTEGER NOT NULL DEFAULT 0, tainted INTEGER NOT NULL DEFAULT 0,
    turns BIGINT NOT NULL DEFAULT 0, status TEXT, model TEXT, kinds INTEGER NOT NULL DEFAULT 0,
    seconds DOUBLE PRECISION NOT NULL DEFAULT 0, input_tokens BIGINT DEFAULT 0,
    output_tokens BIGINT DEFAULT 0, nanodollars BIGINT DEFAULT 0,
    title BLOB, first_words BLOB, metadata BLOB, family TEXT, forked_from TEXT,
    flags INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE entries (
    space TEXT NOT NULL, seq BIGINT NOT NULL, kind TEXT NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (space, seq)
);

-- The assets that a summary entry drew on.
CREATE TABLE citations (
    asset_space TEXT NOT NULL, key TEXT NOT NULL, space TEXT NOT NULL, seq BIGINT NOT NULL,
    PRIMARY KEY (asset_space, key, space, seq)
);

-- The turns that wait for a session. The lowest ticket is next.
CREATE TABLE waiters (
    space TEXT NOT NULL, ticket BIGINT NOT NULL, holder TEXT NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (space, ticket)
);

-- Whether each blob is in use, erased or swept. Its writer and a sweep both try to insert
-- the row, and only one can.
CREATE TABLE blobs (id TEXT PRIMARY KEY, owner TEXT NOT NULL, state INTEGER NOT NULL);

-- Bytes, once for each owner: in a blob, or at a location that is the application's own.
CREATE TABLE contents (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, fingerprint TEXT NOT NULL,
    blob TEXT, size BIGINT NOT NULL, sums BLOB NOT NULL, location BLOB,
    UNIQUE (owner, fingerprint)
);

-- A row with no content is a tombstone. One with a `turn` lasts as long as that turn does.
-- `seq` is how long the session's log was when it was added, and `rewound` that a rewind removed it.
CREATE TABLE assets (
    space TEXT NOT NULL, key TEXT NOT NULL, position BIGINT NOT NULL, content TEXT,
    created_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION, turn TEXT, info BLOB,
    seq BIGINT, rewound INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (space, key)
);
CREATE INDEX assets_by_content ON assets (content);

-- A name's last row says which key it stands for. The earlier ones are for rewinds and forks.
-- In a session, a library's key is followed by a space and the stamp of its file.
{_ALIASES};

-- In these two tables `source` is the id of a content or a space, and a row goes with its source.
CREATE TABLE derived (
    source TEXT NOT NULL, name TEXT NOT NULL, blob TEXT, size BIGINT NOT NULL, sums BLOB NOT NULL,
    data BLOB NOT NULL, PRIMARY KEY (source, name)
);
-- A provider's file whose source is gone waits here, with none, until the provider removes it.
CREATE TABLE provider_files (
    id TEXT PRIMARY KEY, source TEXT, name TEXT NOT NULL, account TEXT NOT NULL, data BLOB NOT NULL
);
CREATE INDEX provider_files_by_source ON provider_files (source);

-- The turn wrote the entries from `first_seq` up to `end_seq`. `models` names all that it called.
CREATE TABLE traces (
    id TEXT PRIMARY KEY, space TEXT NOT NULL, owner TEXT NOT NULL, library TEXT,
    request_id TEXT NOT NULL, ended_at DOUBLE PRECISION NOT NULL,
    status TEXT NOT NULL, model TEXT, kinds INTEGER NOT NULL, seconds DOUBLE PRECISION NOT NULL,
    input_tokens BIGINT, output_tokens BIGINT, nanodollars BIGINT,
    flags INTEGER NOT NULL DEFAULT 0, models TEXT, first_seq BIGINT, end_seq BIGINT,
    data BLOB NOT NULL
)
"""
_TRACE_INDEXES = (
    "CREATE INDEX traces_by_time ON traces (ended_at, id, status, model, kinds, flags, models)",
    "CREATE INDEX traces_by_request ON traces (request_id) WHERE request_id <> id",
)
_INDEXES = f"""
CREATE INDEX spaces_by_time ON spaces (updated_at, id);
CREATE INDEX spaces_by_owner ON spaces (owner, updated_at, id);
CREATE INDEX spaces_by_library ON spaces (library) WHERE library IS NOT NULL;
CREATE INDEX citations_by_space ON citations (space);
CREATE INDEX blobs_to_remove ON blobs (owner) WHERE state = 1;
CREATE INDEX assets_by_expiry ON assets (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX assets_by_turn ON assets (turn) WHERE turn IS NOT NULL;
{_TRACE_INDEXES[0]};
{_TRACE_INDEXES[1]};
CREATE INDEX traces_by_owner ON traces (owner, ended_at);
CREATE INDEX traces_by_space ON traces (space, ended_at);
CREATE INDEX traces_by_library ON traces (library, ended_at) WHERE library IS NOT NULL
"""


# The ids that version 1 gave to a run with no session, and to one input of a job.
_RUN_ID, _JOB_INPUT_ID = re.compile("[0-9a-f]{32}"), re.compile("[0-9a-f]{12}-[0-9a-f]{32}")
_NEW_IN_VERSION_2 = (
    *(("spaces", f"{column} BLOB") for column in ("title", "first_words", "metadata")),
    *(("spaces", f"{column} TEXT") for column in ("family", "forked_from")),
    *((table, "flags INTEGER NOT NULL DEFAULT 0") for table in ("spaces", "traces")),
    *(("traces", column) for column in ("models TEXT", "first_seq BIGINT", "end_seq BIGINT")),
    ("assets", "seq BIGINT"),
    ("assets", "rewound INTEGER NOT NULL DEFAULT 0"),
)


def _to_version_2(db: Connection) -> None:
    """Version 2 adds columns, aliases, optional fields and types of log entry, so old rows stay valid.

    Version 1 kept runs with no session under the user `default`, and each job under a user of the
    job's name. They move to reserved owners, and those users' own conversations stay.
    """
    for table, column in _NEW_IN_VERSION_2:
        db.execute(f"ALTER TABLE {table} ADD COLUMN {column}")
    db.execute(_ALIASES)
    db.execute("DROP INDEX traces_by_time")
    for id, owner, name in db.execute("SELECT id, owner_name, name FROM spaces").fetchall():
        _give_default_title(db, id)
        _flag_turns(db, id)
        if owner == "default" and _RUN_ID.fullmatch(name):
            _move_session(db, Namespace(owner, name), Namespace(NO_USER, name))
        elif _JOB_INPUT_ID.fullmatch(name) and _was_run_by_a_job(db, id):
            _move_session(db, Namespace(owner, name), Namespace(job_owner(owner), name))
    for index in _TRACE_INDEXES:
        db.execute(index)


def _flag_turns(db: Connection, namespace_id: str) -> None:
    """Fill in what the lists filter by, from a session's traces."""
    flags = 0
    for (id,) in db.execute("SELECT id FROM traces WHERE space = ?", (namespace_id,)).fetchall():
        with suppress(StorageError, ValueError, LookupError):  # damage costs only the flags
            trace = load_trace(one(db, "SELECT data FROM traces WHERE id = ?", id)[0])
            own, models = trace_sql.flags_of(trace), trace_sql.models_of(trace)
            db.execute("UPDATE traces SET flags = ?, models = ? WHERE id = ?", (own, models, id))
            flags |= 0 if own & trace_sql.FLAG_BITS["aside"] else own
    sql = "SELECT data FROM entries WHERE space = ? AND kind = ? ORDER BY seq DESC LIMIT 1"
    last = "SELECT max(seq) FROM entries WHERE space = ? AND kind = ?"
    with suppress(StorageError, ValueError):
        if (pause := one(db, sql, namespace_id, "approval")) and json.loads(pause[0]).get(
            "call_ids"
        ):
            paused, spoke = (one(db, last, namespace_id, k)[0] for k in ("approval", "message"))
            flags |= trace_sql.FLAG_BITS["waiting"] * (paused > spoke)
    db.execute("UPDATE spaces SET flags = ? WHERE id = ?", (flags, namespace_id))


def _give_default_title(db: Connection, namespace_id: str) -> None:
    sql = "SELECT data FROM entries WHERE space = ? AND kind = ? ORDER BY seq LIMIT 10"
    with suppress(StorageError, ValueError, LookupError):  # damage costs only the title
        for (data,) in db.execute(sql, (namespace_id, "message")).fetchall():
            message = json.loads(data)["message"]
            text = " ".join(part["text"] for part in message["parts"] if part["type"] == "text")
            if message["role"] == "user" and text.strip():
                return set_first_words(db, namespace_id, text)
    return None


def _was_run_by_a_job(db: Connection, namespace_id: str) -> bool:
    """A job's turns have the idempotency key `map`. An input that failed early has no message."""
    sql = "SELECT data FROM entries WHERE space = ? AND kind = ? ORDER BY seq LIMIT 1"
    first = one(db, sql, namespace_id, "message")
    try:
        return first is None or json.loads(first[0]).get("idempotency_key") == "map"
    except ValueError:  # damaged, so its id has to decide
        return True


def _move_session(db: Connection, old: Namespace, new: Namespace) -> None:
    """Give a session to another owner. Only rows change: contents and blobs keep their names."""
    sql = "UPDATE spaces SET id = ?, owner = ?, owner_name = ? WHERE id = ?"
    db.execute(sql, (new.id, new.owner_id, new.owner, old.id))
    for table, column in (
        *((table, "space") for table in ("entries", "citations", "waiters", "assets", "traces")),
        *((table, "source") for table in ("derived", "provider_files")),
        ("citations", "asset_space"),
    ):
        db.execute(f"UPDATE {table} SET {column} = ? WHERE {column} = ?", (new.id, old.id))
    for id, data in db.execute("SELECT id, data FROM traces WHERE space = ?", (new.id,)).fetchall():
        with suppress(ValueError):  # a damaged trace moves as it is
            data = json.dumps(json.loads(data) | {"user": new.owner}, ensure_ascii=False).encode()
        db.execute("UPDATE traces SET owner = ?, data = ? WHERE id = ?", (new.owner_id, data, id))
    # A file counts towards the old owner's quota only while one of their own sessions has it.
    db.execute(
        "UPDATE contents SET owner = ? WHERE id IN (SELECT content FROM assets WHERE space = ?)"
        " AND NOT EXISTS (SELECT 1 FROM assets a JOIN spaces s ON s.id = a.space"
        " WHERE a.content = contents.id AND s.owner = ?)",
        (new.owner_id, new.id, old.owner_id),
    )


MIGRATIONS: list[Callable[[Connection], None]] = [_to_version_2]
"""Item `n` takes a store from version `n + 1` to the next. `TABLES` describes the newest."""


STALE = "stale"
"""Starts the names of the settings that say what an SQLite file may hold old copies of."""
REWRITE_DUE = f"{STALE} secrets"


def note_stale(db: Connection, name: str) -> None:
    sql = "INSERT INTO settings (name, value) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = ?"
    db.execute(sql, (name, value := new_id(), value))


class Identity(NamedTuple):
    """What opening a store finds out: its random id, and its keys if it is encrypted."""

    id: str
    keyring: "Keyring | None"


def open_store(db: Connection, keys: Sequence[bytes]) -> Identity:
    """Create the tables or migrate them, after checking the version and the encryption key."""
    db.execute("CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)")
    sql = "SELECT name, value FROM settings WHERE name IN ('version', 'id', 'keyring')"
    settings = dict(db.execute(sql).fetchall()) or _create(db, keys)
    version, newest = int(settings["version"]), len(MIGRATIONS) + 1
    if version > newest:
        raise StorageError(
            f"This store has format version {version}, and this release reads up to {newest}. "
            "Upgrade multimodal-kit to open it."
        )
    keyring = None
    if "keyring" in settings and not keys:
        raise ConfigurationError("This store is encrypted. Open it with its encryption_key.")
    if keys and "keyring" not in settings:
        raise ConfigurationError(
            "This store was made without encryption. Open it with no encryption_key, and use "
            "store.maintenance.copy_to(...) to make an encrypted one."
        )
    if keys:
        from multimodal_kit.storage.encryption import Keyring

        keyring = Keyring(keys, settings["keyring"])
    if version < newest:
        for migrate in MIGRATIONS[version - 1 :]:
            migrate(keyring.encrypting(db) if keyring else db)
        db.execute("UPDATE settings SET value = ? WHERE name = 'version'", (str(newest),))
        note_stale(db, f"{STALE} any")
    return Identity(settings["id"], keyring)


def _create(db: Connection, keys: Sequence[bytes]) -> dict[str, str]:
    for statement in f"{TABLES};{_INDEXES}".split(";\n"):
        db.execute(statement)
    settings = {"version": str(len(MIGRATIONS) + 1), "id": new_id()[:12]}
    if keys:
        from multimodal_kit.storage.encryption import new_keyring

        settings["keyring"] = new_keyring(keys[0])
    for setting in settings.items():
        db.execute("INSERT INTO settings (name, value) VALUES (?, ?)", setting)
    return settings
