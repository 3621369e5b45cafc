"""What every database does, so that the SQL is written once."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from multimodal_kit._tasks import uninterrupted
from multimodal_kit._value import new_id
from multimodal_kit.errors import ConfigurationError, StorageError

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from multimodal_kit.storage.encryption import Keyring


P = ParamSpec("P")
T = TypeVar("T")


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """One transaction. An encrypted store encrypts each `str` and `bytes` parameter, so SQL may
    test text for equality and nothing else, and holds no text literals."""

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Cursor:
        """Run one statement, with `?` for each parameter."""

    def now(self) -> float:
        """The database's clock, which all machines share."""

    def lock(self, owner_id: str) -> None:
        """Exclude others who change this owner's files. Take it before any row's lock."""

    def allow_pauses(self) -> None:
        """This transaction will wait for other things, and must not be taken for a stalled one."""


class Identity(NamedTuple):
    id: str
    keyring: "Keyring | None"


class Database(ABC):
    """Runs a plain function of a connection as one transaction, without blocking the loop.

    The function may be run again after a conflict, so it changes nothing outside the database.
    """

    threads = 1

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._keys = keys
        self._identity: Identity | None = None
        self._opening = threading.Lock()

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._workers, self.transact, lambda db: work(db, *args, **kwargs), False
        )

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """It finishes even if the caller is cancelled."""
        return await self.run(lambda: self.transact(lambda db: work(db, *args, **kwargs), True))

    async def run(self, job: Callable[[], T]) -> T:
        """Run a blocking job to its end on the database's own threads."""
        return await uninterrupted(asyncio.get_running_loop().run_in_executor(self._workers, job))

    def transact(self, work: Callable[[Connection], T], writes: bool) -> T:
        """`read` or `write`, for code that is in a thread already."""
        keyring = self.identity().keyring
        if keyring is None:
            return self.transact_unsealed(work, writes)
        return self.transact_unsealed(lambda db: work(keyring.around(db)), writes)

    def identity(self) -> Identity:
        """The first call creates or migrates the tables, and checks the key. It blocks."""
        known = self._identity
        if known is None:
            with self._opening:
                known = self._identity = self._identity or self._open()
        return known

    def _open(self) -> Identity:

        return self.transact_unsealed(lambda db: open_store(db, self._keys), True)

    async def aclose(self) -> None:
        """Let go of the connections. A later use opens new ones."""
        await self.run(self.close)

    def apart(self) -> AbstractContextManager["Database"]:
        """The same data, for a long read that must not hold up this process's turns. It blocks."""
        return nullcontext(self)

    @cached_property
    def _workers(self) -> "ThreadPoolExecutor":
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(self.threads, "multimodal-kit-database")

    @abstractmethod
    def transact_unsealed(self, work: Callable[[Connection], T], writes: bool) -> T:
        """A transaction that sees values as they are stored."""

    @abstractmethod
    def close(self) -> None: ...

    async def scrub(self, thorough: bool) -> None:  # noqa: B027 (optional)
        """Clear what was deleted out of the database's own files, where that is possible."""


def marks(values: Sequence[object]) -> str:
    """The placeholders for `IN (...)` or `VALUES (...)`."""
    return ",".join("?" * len(values))


def one(db: Connection, sql: str, *parameters: Any) -> Any:
    """The statement's only row, or `None`."""
    rows = db.execute(sql, parameters).fetchall()
    return rows[0] if rows else None


# `owner` is always an owner's id, and `namespace` and `library` are spaces' ids.
TABLES = """
-- A session, or with an empty name a library. `revision` changes whenever entries are removed.
-- `holder` is the turn that holds it, `queued` says that others may be waiting, and `tainted`
-- that an asset was erased under that turn. The last columns sum up its turns, for listing.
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
    output_tokens BIGINT DEFAULT 0, nanodollars BIGINT DEFAULT 0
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

-- Each blob's fate. Its writer and a sweep both try to insert the row, and only one can.
CREATE TABLE blobs (id TEXT PRIMARY KEY, owner TEXT NOT NULL, state INTEGER NOT NULL);

-- Bytes, once for each owner: in a blob, or at a location that is the application's own.
CREATE TABLE contents (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, fingerprint TEXT NOT NULL,
    blob TEXT, size BIGINT NOT NULL, sums BLOB NOT NULL, location BLOB,
    UNIQUE (owner, fingerprint)
);

-- A row with no content is a tombstone. One with a `turn` lasts as long as that turn does.
CREATE TABLE assets (
    space TEXT NOT NULL, key TEXT NOT NULL, position BIGINT NOT NULL, content TEXT,
    created_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION, turn TEXT, info BLOB,
    PRIMARY KEY (space, key)
);
CREATE INDEX assets_by_content ON assets (content);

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

CREATE TABLE traces (
    id TEXT PRIMARY KEY, space TEXT NOT NULL, owner TEXT NOT NULL, library TEXT,
    request_id TEXT NOT NULL, ended_at DOUBLE PRECISION NOT NULL,
    status TEXT NOT NULL, model TEXT, kinds INTEGER NOT NULL, seconds DOUBLE PRECISION NOT NULL,
    input_tokens BIGINT, output_tokens BIGINT, nanodollars BIGINT, data BLOB NOT NULL
)
"""

# A store in memory is small, and is quicker without these.
_INDEXES = """
CREATE INDEX spaces_by_time ON spaces (updated_at, id);
CREATE INDEX spaces_by_owner ON spaces (owner, updated_at, id);
CREATE INDEX spaces_by_library ON spaces (library) WHERE library IS NOT NULL;
CREATE INDEX citations_by_space ON citations (space);
CREATE INDEX blobs_to_remove ON blobs (owner) WHERE state = 1;
CREATE INDEX assets_by_expiry ON assets (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX assets_by_turn ON assets (turn) WHERE turn IS NOT NULL;
CREATE INDEX traces_by_time ON traces (ended_at, id, status, model, kinds);
CREATE INDEX traces_by_owner ON traces (owner, ended_at);
CREATE INDEX traces_by_space ON traces (space, ended_at);
CREATE INDEX traces_by_library ON traces (library, ended_at) WHERE library IS NOT NULL
"""

MIGRATIONS: list[Callable[[Connection], None]] = []
"""Item `n` takes a store from version `n + 1` to the next. The tables above are the newest."""


def open_store(db: Connection, keys: Sequence[bytes]) -> Identity:
    """Create the tables, or bring them up to date. `settings` is the one that is never encrypted."""
    db.execute("CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)")
    settings = dict(db.execute("SELECT name, value FROM settings").fetchall()) or _create(db, keys)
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
            migrate(keyring.around(db) if keyring else db)
        db.execute("UPDATE settings SET value = ? WHERE name = 'version'", (str(newest),))
    return Identity(settings["id"], keyring)


def _create(db: Connection, keys: Sequence[bytes]) -> dict[str, str]:
    for statement in f"{TABLES};{_INDEXES}".split(";\n"):
        db.execute(statement)
    settings = {"version": str(len(MIGRATIONS) + 1), "id": new_id()[:12]}
    if keys:
        from multimodal_kit.storage.encryption import new_keyring

        settings["keyring"] = new_keyring(keys[0])
    for setting in settings.items():
        db.execute("INSERT INTO settings VALUES (?, ?)", setting)
    return settings
