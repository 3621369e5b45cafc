"""The base class of the databases, which runs transactions without blocking the event loop.

The drivers are synchronous. A whole transaction runs in one worker thread, which costs one switch
of thread however many statements it has, and means that a cancelled caller can never leave a
transaction half done.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Concatenate, ParamSpec, TypeVar

from multimodal_kit._tasks import ForkAware
from multimodal_kit.storage.schema import Identity, open_store
from multimodal_kit.storage.sql import Connection
from multimodal_kit.storage.work_queue import WorkQueue

P = ParamSpec("P")
T = TypeVar("T")


class Database(ForkAware, ABC):
    """Runs a plain function of a `Connection` as one transaction.

    After a conflict or a lost connection the function is run again, so it must change nothing
    outside the database.
    """

    threads = 1
    _queue: WorkQueue

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._keys = keys
        self._identity: Identity | None = None
        self._opening = threading.Lock()
        super().__init__()

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a read-only transaction."""
        return await self._queue.run(
            lambda: self.transact(lambda db: work(db, *args, **kwargs), False)
        )

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a transaction that may write. It finishes even if the caller is cancelled."""
        return await self.run(lambda: self.transact(lambda db: work(db, *args, **kwargs), True))

    async def run(self, job: Callable[[], T]) -> T:
        """Run a blocking job to its end on the database's own threads."""
        return await self._queue.run(job, to_the_end=True)

    def transact(self, work: Callable[[Connection], T], writes: bool) -> T:
        """Like `read` or `write`, for code that is in a worker thread already. It blocks."""
        keyring = self.identity().keyring
        sealed = work if keyring is None else lambda db: work(keyring.encrypting(db))
        return self._call(lambda: self.transact_unsealed(sealed, writes))

    def _call(self, job: Callable[[], T]) -> T:
        return self._queue.call(job)

    def identity(self) -> Identity:
        """The store's id and keys.

        The first call blocks while it creates or migrates the tables and checks the encryption key.
        """
        return self._identity or self._call(self._open_once)

    def _open_once(self) -> Identity:
        with self._opening:
            self._identity = self._identity or self._open()
            return self._identity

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

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._opening = threading.Lock()

    @abstractmethod
    def transact_unsealed(self, work: Callable[[Connection], T], writes: bool) -> T:
        """Run a transaction that sees values as they are stored, with no decryption."""

    @abstractmethod
    def close(self) -> None: ...

    async def scrub(self, thorough: bool) -> None:
        """Overwrite what was deleted in the database's own files, if this database can."""
