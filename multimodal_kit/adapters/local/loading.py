"""Models that load on first use."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class Lazy(Generic[T]):
    """A value that is loaded once for all event loops. A load that failed is tried again."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._future: Future[T] | None = None

    @property
    def loaded(self) -> T | None:
        future = self._future
        return future.result() if future and future.done() and not future.exception() else None

    def forget(self, value: T) -> None:
        """Load afresh next time, unless `value` has been replaced already."""
        with self._lock:
            if self.loaded is value:
                self._future = None

    async def get(self) -> T:
        with self._lock:
            future = self._future
            if future is None or (future.done() and future.exception()):
                future = self._future = Future()
                future.set_running_or_notify_cancel()  # one waiter's cancel spares the others
                # A daemon, so that Ctrl-C does not wait for a download.
                threading.Thread(target=self._fill, args=(future,), daemon=True).start()
        return future.result() if future.done() else await asyncio.wrap_future(future)

    def _fill(self, future: Future[T]) -> None:
        try:
            future.set_result(self._load())
        except BaseException as error:
            future.set_exception(error)
