"""The base class of the databases, which runs transactions without blocking the event loop.

The drivers are synchronous. A whole transaction runs in one worker thread, which costs one switch
of thread however many statements it has, and means that a cancelled caller can never leave a
transaction half done.
"""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from multimodal_kit._tasks import uninterrupted
from multimodal_kit.storage.schema import Identity, open_store
from multimodal_kit.storage.sql import Connection

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor


P = ParamSpec("P")
T = TypeVar("T")


class Database(ABC):
    """Runs a plain function of a `Connection` as one transaction.

    After a conflict or a lost connection the function is run again, so it must change nothing
    outside the database.
    """

    threads = 1

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._keys = keys
        self._identity: Identity | None = None
        self._opening = threading.Lock()

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a read-only transaction."""
        return await asyncio.get_running_loop().run_in_executor(
            self._workers, self.transact, lambda db: work(db, *args, **kwargs), False
        )

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a transaction that may write. It finishes even if the caller is cancelled."""
        return await self.run(lambda: self.transact(lambda db: work(db, *args, **kwargs), True))

    async def run(self, job: Callable[[], T]) -> T:
        """Run a blocking job to its end on the database's own threads."""
        return await uninterrupted(asyncio.get_running_loop().run_in_executor(self._workers, job))

    def transact(self, work: Callable[[Connection], T], writes: bool) -> T:
        """Like `read` or `write`, for code that is in a worker thread already. It blocks."""
        keyring = self.identity().keyring
        if keyring is None:
            return self.transact_unsealed(work, writes)
        return self.transact_unsealed(lambda db: work(keyring.encrypting(db)), writes)

    def identity(self) -> Identity:
        """The store's id and keys.

        The first call blocks while it creates or migrates the tables and checks the encryption key.
        """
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

    def for_long_read(self) -> AbstractContextManager["Database"]:
        """A handle on the same data, through which a long read does not hold up this process's
        turns.

        It blocks.
        """
        return nullcontext(self)

    @cached_property
    def _workers(self) -> "ThreadPoolExecutor":
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(self.threads, "multimodal-kit-database")

    @abstractmethod
    def transact_unsealed(self, work: Callable[[Connection], T], writes: bool) -> T:
        """Run a transaction that sees values as they are stored, with no decryption."""

    @abstractmethod
    def close(self) -> None: ...

    async def scrub(self, thorough: bool) -> None:  # noqa: B027 (optional)
        """Overwrite what was deleted in the database's own files, if this database can."""
