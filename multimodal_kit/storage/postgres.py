"""PostgreSQL, through a pool of connections that outlasts a restart of the server."""

import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from multimodal_kit._value import new_id
from multimodal_kit.errors import ConfigurationError, StorageError
from multimodal_kit.limits import CONNECT_TIMEOUT, Limits
from multimodal_kit.storage import database
from multimodal_kit.storage.database import Connection, Cursor, Database, Identity, T, one

_SCHEMA = "multimodal_kit"
_DEFAULTS = {
    "application_name": "multimodal-kit",
    "client_encoding": "utf8",
    "connect_timeout": int(CONNECT_TIMEOUT),
    # Notice a server that has vanished without closing the connection.
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
# Each write counts itself in its connection's row. When the answer to a COMMIT is lost, the row
# tells whether it took effect.
_COMMITS = (
    "CREATE TABLE IF NOT EXISTS commits (link TEXT PRIMARY KEY, number BIGINT, at TIMESTAMPTZ)"
)
_COUNT = (
    "INSERT INTO commits VALUES ('{}', {}, now()) ON CONFLICT (link) DO UPDATE"
    " SET number = greatest(commits.number, excluded.number), at = now() RETURNING number"
)


class _Link:
    """A connection, as the SQL sees it."""

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw, self.id, self.writes = raw, new_id(), 0
        self._cursor = raw.cursor()
        self._clock = 0.0

    def begin(self, statements: str) -> None:
        """One round trip, which also reads the server's clock."""
        clock = "SELECT extract(epoch FROM clock_timestamp())::float8"
        cursor = self._cursor.execute(f"{statements}; {clock}", prepare=False)
        while cursor.nextset():
            pass
        self._clock = cursor.fetchall()[0][0] - time.monotonic()

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        return self._cursor.execute(_dialect(sql), parameters)

    def now(self) -> float:
        return self._clock + time.monotonic()

    def lock(self, owner_id: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(?::bigint)", (int(owner_id[:15], 16),))

    def allow_pauses(self) -> None:
        self.execute("SET LOCAL idle_in_transaction_session_timeout = 0")


@lru_cache(maxsize=256)
def _dialect(sql: str) -> str:
    return sql.replace("?", "%s").replace(" BLOB", " BYTEA")


class Postgres(Database):
    """Each of the database's threads uses one connection at a time, which bounds the pool."""

    def __init__(self, address: str, keys: Sequence[bytes], limits: Limits) -> None:
        super().__init__(keys)
        self._idle: list[_Link] = []
        self._failing_since: float | None = None
        self.threads, self._wait = limits.database_connections, limits.storage_wait
        self._options = {**_DEFAULTS, **_parsed(address)}
        # Set for each transaction, so that a pooling proxy may sit in between. The last setting
        # frees the locks of a worker that stalls inside one.
        self._settings = (
            f"SET LOCAL search_path = {_SCHEMA};"
            f" SET LOCAL lock_timeout = {_milliseconds(self._wait)};"
            f" SET LOCAL idle_in_transaction_session_timeout = {_milliseconds(limits.turn_lease)}"
        )

    def transact_unsealed(self, work: Callable[[Connection], T], writes: bool) -> T:
        return self._retried(lambda: self._attempt(work, writes))

    def _attempt(self, work: Callable[[Connection], T], writes: bool) -> T:
        with self._link() as link:
            if writes:
                link.writes += 1
                count = _COUNT.format(link.id, link.writes)
                link.begin(f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._settings}; {count}")
            else:
                link.begin(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {self._settings}")
            result = work(link)
            try:
                link.raw.commit()
            except psycopg.Error:
                if not (writes and link.raw.broken and self._retried(lambda: self._took(link))):
                    raise
            return result

    def _took(self, lost: _Link) -> bool:
        """Whether a lost connection's last write committed. Its row's lock makes this wait to know."""
        with self._link() as link:
            link.begin(f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._settings}")
            return bool(one(link, _COUNT.format(lost.id, 0))[0] == lost.writes)

    def _open(self) -> Identity:
        """Not tried again: at first, a failure is most likely a wrong address or password."""
        try:
            with self._link() as link:
                link.begin(f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._settings}")
                link.allow_pauses()
                link.lock(b"schema".hex())  # processes that start together take turns
                if not one(link, "SELECT 1 FROM pg_namespace WHERE nspname = ?", _SCHEMA):
                    link.execute(f"CREATE SCHEMA {_SCHEMA}")
                link.execute(_COMMITS)
                link.execute("DELETE FROM commits WHERE at < now() - interval '1 day'")
                identity = database.open_store(link, self._keys)
                link.raw.commit()
                return identity
        except psycopg.Error as error:
            raise self._failure(error) from None

    def _retried(self, attempt: Callable[[], T]) -> T:
        """The wait counts from the start of an outage, or work that has queued would each wait anew."""
        failures = 0
        while True:
            try:
                result, self._failing_since = attempt(), None
                return result
            except psycopg.Error as error:
                if not _may_pass(error):
                    raise self._failure(error) from None  # the cause holds the password
                since = self._failing_since = self._failing_since or time.monotonic()
                if failures and time.monotonic() > since + self._wait:
                    raise self._failure(error) from None
            failures += 1
            time.sleep(random.uniform(0, min(0.01 * failures**2, 1)))

    @contextmanager
    def _link(self) -> Iterator[_Link]:
        try:
            link = self._idle.pop()
        except IndexError:
            link = _Link(psycopg.connect(autocommit=True, **self._options))
        try:
            yield link
        finally:
            try:
                if link.raw.info.transaction_status != TransactionStatus.IDLE:
                    link.raw.rollback()
                self._idle.append(link)
            except psycopg.Error:
                link.raw.close()
                self.close()  # the others have most likely been cut off too

    def _failure(self, error: psycopg.Error) -> StorageError:
        cause = error.diag.message_primary or " ".join(str(error).split())  # no row's values
        if password := self._options.get("password"):
            cause = cause.replace(password, "[redacted]")
        return StorageError(f"PostgreSQL failed: {cause}")

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for link in idle:
            link.raw.close()

    __del__ = close


def _milliseconds(seconds: float) -> int:
    return int(min(max(seconds * 1000, 1), 2**31 - 1))  # to PostgreSQL, 0 is for ever


def _may_pass(error: psycopg.Error) -> bool:
    """A lost connection, a deadlock, a server that is restarting, or one with no free slot."""
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "40", "57P", "53300", "25P03"))


def _parsed(address: str) -> dict[str, Any]:
    try:
        options = conninfo_to_dict(re.sub(r"^(\w+)\+\w+://", r"\1://", address.strip()))
    except psycopg.Error:
        options = None
    # An unescaped password spills into other fields, which errors would then quote.
    if (
        options is None
        or "@" in f"{options.get('host')}{options.get('dbname')}"
        or not re.fullmatch(r"[\d,]*", str(options.get("port", "")))
    ):
        raise ConfigurationError(
            "The connection string is malformed. Its form is postgresql://USER:PASSWORD@HOST/NAME, "
            "with any @ : / ? or % in the password percent-encoded."
        )
    return options
