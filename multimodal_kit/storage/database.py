"""What every database does, so that the SQL is written once."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from multimodal_kit._tasks import uninterrupted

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
        from multimodal_kit.storage import schema

        return self.transact_unsealed(lambda db: schema.open_store(db, self._keys), True)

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
