"""The threads in which storage blocks, and the deadlines of the calls that wait for them.

Each database and each place for blobs has a queue of its own, so one that stalls holds up only
those who need it. A deadline bounds silence and not duration: work calls `made_progress` as it
goes, so a large file or a long migration can take as long as it needs.

A watchdog thread keeps the deadlines, which costs a call no timer. A caller that has been cancelled
is let go after a moment's silence. Its work still goes on, since it may be what frees a session.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from multimodal_kit._tasks import ForkAware, callers, uninterrupted
from multimodal_kit.errors import StorageError

T = TypeVar("T")
_GRACE = 1.0  # seconds of silence that a cancelled caller waits out
_POLL = 0.1
_IDLE = 5.0  # seconds after which a thread with nothing to do ends


class Job:
    """One call, from when it is queued until its work has ended."""

    def __init__(
        self, queue: "WorkQueue", work: Callable[[], Any], wake: Callable[[], object]
    ) -> None:
        self.queue, self.work, self._wake = queue, work, wake
        self.callers, self.progress_at = callers(), time.monotonic()
        self.is_running = self.is_answered = self.is_abandoned = False
        self.interrupts: list[Callable[[], object]] = []
        """What the work has registered to break off its blocking calls from another thread."""
        self._outcomes: list[tuple[Any, BaseException | None]] = []

    def answer(self, value: Any, error: BaseException | None) -> None:
        """Wake the caller. Both the worker and the watchdog may answer, and the first counts."""
        self._outcomes.append((value, error))
        self.is_answered = True
        with suppress(RuntimeError):  # the caller's loop has closed
            self._wake()

    def result(self) -> Any:
        value, error = self._outcomes.pop(0)
        try:
            if error:
                raise error
            return value
        finally:
            del error  # its traceback holds this frame, and the cycle would keep the store alive

    def abandon(self) -> None:
        self.is_abandoned = True
        for interrupt in list(self.interrupts):
            with suppress(OSError):
                interrupt()


class _ThreadState(threading.local):
    job: Job | None = None


_thread = _ThreadState()


def current_job() -> Job | None:
    """The job that this thread is working on, if it is a queue's."""
    return _thread.job


def made_progress() -> None:
    """Put off the deadline of this thread's job, and of those that wait behind it."""
    if job := _thread.job:
        job.progress_at = job.queue.progress_at = time.monotonic()


def check_abandoned() -> None:
    """Raise if nobody waits for this thread's job any longer, so that it does nothing more."""
    if (job := _thread.job) and job.is_abandoned:
        raise StorageError("The call was given up.")


class WorkQueue(ForkAware):
    """Runs blocking work in up to `threads` threads. Its errors call the storage `name`.

    The threads are daemons, unlike an executor's, so that stalled work cannot keep a process alive.
    """

    def __init__(self, name: str, threads: int, wait: float) -> None:
        self._name, self._most = name, threads
        # A little longer than a database's own waits for a lock, whose errors say more.
        self._patience = max(wait, _GRACE) + _GRACE
        self._reset()
        super().__init__()

    def _reset(self) -> None:
        self._lock, self._waiting = threading.Lock(), SimpleQueue[Job]()
        self._jobs: set[Job] = set()
        self._threads, self._is_watched = 0, False
        self.progress_at = self._stalled_at = 0.0

    def after_fork(self, in_child: bool) -> None:
        if in_child:  # it has none of the threads, and the queued work is the parent's
            self._reset()

    async def run(self, work: Callable[[], T], *, to_the_end: bool = False) -> T:
        """With `to_the_end`, a cancel is raised only once the work has ended or has stalled."""
        loop = asyncio.get_running_loop()
        answered = loop.create_future()
        job = self._submit(work, lambda: loop.call_soon_threadsafe(_resolve, answered))
        try:
            await (uninterrupted(answered) if to_the_end else answered)
        except asyncio.CancelledError:
            job.is_abandoned |= not to_the_end
            raise
        return cast(T, job.result())

    def call(self, work: Callable[[], T]) -> T:
        """`run`, for code that may block. Inside another job, the work is part of that one."""
        if _thread.job:
            check_abandoned()
            value = work()
            made_progress()
            return value
        answered = threading.Event()
        job = self._submit(work, answered.set)
        try:
            if not answered.wait(_GRACE / 2):
                job.callers.on_slow_call()
                answered.wait()
            return cast(T, job.result())
        finally:
            job.abandon()

    def _submit(self, work: Callable[[], Any], wake: Callable[[], object]) -> Job:
        job = Job(self, work, wake)
        with self._lock:
            self._jobs.add(job)
            self._waiting.put(job)
            if self._threads < min(len(self._jobs), self._most):
                _start_thread(self._work)
                self._threads += 1
            if not self._is_watched:
                _start_thread(self._watch)
                self._is_watched = True
        return job

    def _work(self) -> None:
        while True:
            try:
                self._do(self._waiting.get(timeout=_IDLE))
            except Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._threads -= 1
                        return

    def _do(self, job: Job) -> None:
        _thread.job, value, failure = job, None, None
        job.progress_at, job.is_running = max(job.progress_at, self.progress_at), True
        try:
            check_abandoned()
            value = job.work()
            made_progress()
        except BaseException as error:
            failure = error
        _thread.job = None
        with self._lock:
            self._jobs.discard(job)
        job.answer(value, failure)

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL)
            with self._lock:
                jobs, self._is_watched = list(self._jobs), bool(self._jobs)
            if not jobs:
                return
            while jobs:
                self._check(jobs.pop())

    def _check(self, job: Job) -> None:
        now = time.monotonic()
        silence = now - max(job.progress_at, 0 if job.is_running else self.progress_at)
        if silence < _GRACE:
            return
        if silence > self._patience:
            if not job.is_answered:
                self._stalled_at = now
                job.answer(None, self._no_answer(silence))
            job.abandon()
        elif not job.is_answered and (
            job.callers.is_cancelled
            # Cleaning up after a call that stalled must not take as long again for each step.
            or (job.callers.is_cleaning_up and self._stalled_at > self.progress_at)
        ):
            job.answer(None, self._no_answer(silence))

    def _no_answer(self, seconds: float) -> StorageError:
        return StorageError(
            f"{self._name} gave no answer for {seconds:.0f} s. Check that it is running and can be "
            "reached, or raise Limits.storage_wait. A write may still have taken effect."
        )


def _start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="multimodal-kit-storage", daemon=True).start()


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
