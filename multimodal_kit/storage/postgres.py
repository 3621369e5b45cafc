"""PostgreSQL, through a small pool of connections that survives a restart of the server.

A transaction that fails for a passing reason is run again. To make that safe, each write also
counts itself in the table `commits`, which tells whether a COMMIT whose answer was lost took
effect.

A pooler such as PgBouncer may stand in between, in transaction mode too. So settings and locks last
for one transaction only, and statements are prepared, which is quicker, only on a direct
connection.
"""

import os
import random
import re
import socket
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
from multimodal_kit.storage.database import Database, T
from multimodal_kit.storage.schema import Identity, open_store
from multimodal_kit.storage.sql import Connection, Cursor, one
from multimodal_kit.storage.work_queue import WorkQueue, check_abandoned, current_job, made_progress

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
_CREATE_COMMITS = (
    "CREATE TABLE IF NOT EXISTS commits (link TEXT PRIMARY KEY, number BIGINT, at TIMESTAMPTZ)"
)
_COUNT_WRITE = (
    "INSERT INTO commits VALUES ('{}', {}, now()) ON CONFLICT (link) DO UPDATE"
    " SET number = greatest(commits.number, excluded.number), at = now() RETURNING number"
)


class _PooledConnection:
    """A psycopg connection as a `Connection`, with an id and a count of its writes."""

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw, self.id, self.writes = raw, new_id(), 0
        self._cursor = raw.cursor()
        self._clock, self._is_new = 0.0, True
        self._socket = socket.fromfd(raw.fileno(), socket.AF_INET, socket.SOCK_STREAM)

    def interrupt(self) -> None:
        """From any thread, make a call that waits for a silent server fail as on a lost connection."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.raw.close()
        self._socket.close()

    def leave_to_parent(self) -> None:
        """Close it in a forked child, whose goodbye would otherwise end the parent's connection."""
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.raw.fileno(), inheritable=False)
        self.close()

    def begin(self, statements: str) -> None:
        """Start a transaction and read the server's clock, in one round trip."""
        if self._is_new and _is_behind_a_pooler(self.raw):
            # Each transaction then gets whichever server connection is free, on which a statement
            # that was prepared earlier is missing, or is another client's.
            self.raw.prepare_threshold = None
        self._is_new = False
        clock = "SELECT extract(epoch FROM clock_timestamp())::float8"
        cursor = self._cursor.execute(f"{statements}; {clock}", prepare=False)
        while cursor.nextset():
            pass
        self._clock = cursor.fetchall()[0][0] - time.monotonic()

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        cursor = self._cursor.execute(_in_dialect(sql), parameters)
        made_progress()
        return cursor

    def now(self) -> float:
        return self._clock + time.monotonic()

    def lock(self, owner_id: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(?::bigint)", (int(owner_id[:15], 16),))

    def allow_pauses(self) -> None:
        self.execute("SET LOCAL idle_in_transaction_session_timeout = 0")

    def note_erasure(self, owner_id: str, of_all: bool) -> None:
        pass


def _is_behind_a_pooler(raw: psycopg.Connection[Any]) -> bool:
    """A pooler greets its clients with a made-up process id, so that it can route their cancels."""
    server_pid = raw.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0]
    return bool(server_pid != raw.info.backend_pid)


@lru_cache(maxsize=256)
def _in_dialect(sql: str) -> str:
    return sql.replace("?", "%s").replace(" BLOB", " BYTEA")


class Postgres(Database):
    """Each of the database's threads uses one connection at a time, which bounds the pool."""

    def __init__(self, address: str, keys: Sequence[bytes], limits: Limits) -> None:
        self._idle: list[_PooledConnection] = []
        self._failing_since: float | None = None
        self.threads, self._wait = limits.database_connections, limits.storage_wait
        self._queue = WorkQueue("PostgreSQL", self.threads, self._wait)
        super().__init__(keys)
        self._options = {**_DEFAULTS, **_connection_options(address)}
        # Set for each transaction, so that a pooling proxy may sit in between. The last setting
        # frees the locks of a worker that stalls inside one.
        self._settings = (
            f"SET LOCAL search_path = {_SCHEMA};"
            f" SET LOCAL lock_timeout = {_milliseconds(self._wait)};"
            f" SET LOCAL idle_in_transaction_session_timeout = {_milliseconds(limits.turn_lease)}"
        )

    def transact_unsealed(self, work: Callable[[Connection], T], writes: bool) -> T:
        return self._with_retries(lambda: self._attempt(work, writes))

    def _attempt(self, work: Callable[[Connection], T], writes: bool) -> T:
        with self._borrow() as connection:
            if writes:
                connection.writes += 1
                count = _COUNT_WRITE.format(connection.id, connection.writes)
                connection.begin(f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._settings}; {count}")
            else:
                connection.begin(
                    f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {self._settings}"
                )
            result = work(connection)
            try:
                connection.raw.commit()
            except psycopg.Error:
                if not (
                    writes
                    and connection.raw.broken
                    and self._with_retries(lambda: self._did_commit(connection))
                ):
                    raise
            return result

    def _did_commit(self, lost: _PooledConnection) -> bool:
        """Whether a lost connection's last write committed.

        If the server is still deciding, the lock on that connection's row in `commits` makes this
        wait.
        """
        with self._borrow() as connection:
            connection.begin(f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._settings}")
            return bool(one(connection, _COUNT_WRITE.format(lost.id, 0))[0] == lost.writes)

    def _open(self) -> Identity:
        """Open the store in one try: a failure this early is most likely a wrong address or password."""
        try:
            with self._borrow() as connection:
                connection.begin(f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._settings}")
                connection.allow_pauses()
                connection.lock(b"schema".hex())  # processes that start together take turns
                if not one(connection, "SELECT 1 FROM pg_namespace WHERE nspname = ?", _SCHEMA):
                    connection.execute(f"CREATE SCHEMA {_SCHEMA}")
                connection.execute(_CREATE_COMMITS)
                connection.execute("DELETE FROM commits WHERE at < now() - interval '1 day'")
                identity = open_store(connection, self._keys)
                connection.raw.commit()
                return identity
        except psycopg.Error as error:
            raise self._failure(error) from None

    def _with_retries(self, attempt: Callable[[], T]) -> T:
        """Run `attempt` again after transient failures, for up to `Limits.storage_wait`.

        That time counts from the start of the outage. Otherwise each queued transaction would wait
        the whole of it in turn.
        """
        failures = 0
        while True:
            check_abandoned()
            try:
                result, self._failing_since = attempt(), None
                return result
            except psycopg.Error as error:
                if not _is_transient(error):
                    raise self._failure(error) from None  # the cause holds the password
                since = self._failing_since = self._failing_since or time.monotonic()
                if failures and time.monotonic() > since + self._wait:
                    raise self._failure(error) from None
            failures += 1
            time.sleep(random.uniform(0, min(0.01 * failures**2, 1)))

    @contextmanager
    def _borrow(self) -> Iterator[_PooledConnection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _PooledConnection(psycopg.connect(autocommit=True, **self._options))
        interrupts = job.interrupts if (job := current_job()) else []
        interrupts.append(connection.interrupt)
        try:
            yield connection
        finally:
            try:
                if connection.raw.info.transaction_status != TransactionStatus.IDLE:
                    connection.raw.rollback()
                interrupts.remove(connection.interrupt)
                self._idle.append(connection)
            except psycopg.Error:
                connection.close()
                self.close()  # the others have most likely been cut off too

    def _failure(self, error: psycopg.Error) -> StorageError:
        cause = error.diag.message_primary or " ".join(str(error).split())  # no row's values
        if password := self._options.get("password"):
            cause = cause.replace(password, "[redacted]")
        return StorageError(f"PostgreSQL failed: {cause}")

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    __del__ = close

    def after_fork(self, in_child: bool) -> None:
        super().after_fork(in_child)
        while in_child and self._idle:
            self._idle.pop().leave_to_parent()


def _milliseconds(seconds: float) -> int:
    return int(min(max(seconds * 1000, 1), 2**31 - 1))  # to PostgreSQL, 0 is for ever


def _is_transient(error: psycopg.Error) -> bool:
    """A lost connection, a deadlock, a server that is restarting, or one with no free slot."""
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "40", "57P", "53300", "25P03"))


def _connection_options(address: str) -> dict[str, Any]:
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
