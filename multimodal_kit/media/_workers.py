"""A small pool of warm worker processes, in which the readers of SVG, PDF and documents run.

A file of a few kilobytes can crash such a reader, or keep it busy for hours while it takes all the
memory there is. A thread can be neither stopped nor capped, so each job runs in a process that is
killed when it passes its limits or its caller is cancelled. Only that one file fails.

The usual pools do not fit. Those built on `multiprocessing` cannot start in a daemonic process
such as Celery's, and most of them, like anyio's, import the application's main script again.

`run` blocks, like the rest of this package. Async code reaches it through `run_in_thread`, which
tells the pool whose file it is and passes a cancel on.
"""

import atexit
import faulthandler
import gc
import os
import pickle
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from multimodal_kit.errors import MediaError, MediaLimitError, MultimodalKitError
from multimodal_kit.limits import MB, Limits

if TYPE_CHECKING:
    from asyncio import Semaphore
    from concurrent.futures import Executor

T = TypeVar("T")

WARM_WORKERS = min(os.cpu_count() or 1, 4)
_MAX_WORKERS = WARM_WORKERS + 6  # the others start only for users who are stuck behind slow jobs
_SLOW_SECONDS = 0.5
_WATCH_SECONDS = 0.05
_RETIRE_BYTES = 300 * MB  # an idle worker that is this large is holding on to freed memory
_BUSY_THREADS = min((os.cpu_count() or 1) + 4, 32)  # as in asyncio's own executor
_MAX_THREADS = 1000


def run(
    function: Callable[..., T],
    *args: object,
    limits: Limits | None = None,
    callbacks: Sequence[Callable[..., object]] = (),
) -> T:
    """Return `function(*args)`, computed in a worker.

    The function must be at the top level of a module, and its arguments and result are pickled.
    For each of `callbacks` it gets one more argument, which calls that callback in this process.
    `limits` defaults to those that were given to `run_in_thread`.

    A crash raises `MediaError`, and too much time or memory `MediaLimitError`. The library's own
    errors and `ModuleNotFoundError` arrive as they were raised. Any other arrives as a `ValueError`
    with the same text, since unpickling it would import the reader here.
    """
    if _python() is None:
        return function(*args, *callbacks)
    caller = _caller.get(None) or _Caller()
    job, pool = _Job(caller, limits or caller.limits), _pool
    caller.on_wait()
    try:
        worker = pool.start(job)
        worker.send((function, args, len(callbacks), job.limits.conversion_timeout))
        while (message := worker.receive())[0] == "call":
            number, arguments = message[1]
            worker.send(callbacks[number](*arguments))
        job.is_complete = True
    except _WorkerLostError as lost:
        raise job.failure or MediaError(
            f"The file crashed the program that reads it (exit code {lost}). It may be damaged or "
            "too complex. Save it again, or convert it to another format."
        ) from None
    finally:
        pool.finish(job)
    outcome, value = message
    if outcome == "raise":
        raise _out_of_memory(job.limits) if isinstance(value, MemoryError) else value
    result: T = value
    return result


async def run_in_thread(
    work: Callable[[], T],
    *,
    user: Hashable = None,
    limits: Limits = Limits(),  # noqa: B008 (frozen)
    wait_on_cancel: bool = False,
) -> T:
    """Like `asyncio.to_thread`, for work that calls this package on the files of `user`.

    Users take turns at the worker processes, and a cancel kills the one that `work` is waiting for.
    The thread itself cannot be stopped; `wait_on_cancel` delays the cancel until it has ended.
    """
    import asyncio  # not at the top, so that workers start sooner

    from multimodal_kit._tasks import note_caller, uninterrupted

    # Only a few threads decode at once, which bounds memory. One that waits for a worker gives its
    # place up, or slow PDFs would keep every other file out. The user's own places bound those.
    loop = asyncio.get_running_loop()
    own, shared = (
        _thread_places.setdefault(key, asyncio.Semaphore(_BUSY_THREADS))
        for key in ((loop, user), (loop,))
    )
    held: list[Semaphore] = []

    def release(*places: "Semaphore") -> None:
        for place in places:
            if place in held:
                held.remove(place)
                place.release()

    def on_wait() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(release, shared)

    def on_done(future: "asyncio.Future[T]") -> None:
        release(own, shared)
        if not future.cancelled():
            future.exception()  # after a cancel nobody else looks, and asyncio would log it

    caller, context = _Caller(user, limits, on_wait), copy_context()
    context.run(_caller.set, caller)
    context.run(note_caller, on_wait)  # so that a stalled bucket sees a cancel, and frees the place
    try:
        for place in own, shared:
            await place.acquire()
            held.append(place)
        future = loop.run_in_executor(_threads(os.getpid()), context.run, work)
    except BaseException:
        release(own, shared)
        raise
    future.add_done_callback(on_done)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        caller.is_cancelled = True
        if wait_on_cancel:
            await uninterrupted(asyncio.wait([future]))
        raise
    return future.result()


def on_all_cores(work: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
    """`work(*arguments)` for each call, in threads. It is for work that releases the GIL."""
    if len(calls) == 1:
        return [work(*calls[0])]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(WARM_WORKERS, "multimodal-kit-media") as threads:
        return list(threads.map(lambda arguments: work(*arguments), calls))


def shut_down() -> None:
    """End the idle workers. The next job starts a new one."""
    with _pool.changed:
        idle, _pool.idle = _pool.idle, []
    for worker in idle:
        worker.close()


@dataclass
class _Caller:
    """On whose behalf a thread is working."""

    user: Hashable = None
    limits: Limits = field(default_factory=Limits)
    on_wait: Callable[[], None] = lambda: None
    is_cancelled: bool = False


@dataclass(eq=False)
class _Job:
    caller: _Caller
    limits: Limits
    worker: "_Worker | None" = None
    started: float = 0
    is_complete: bool = False
    """The worker has given its last message, so it can take another job."""
    failure: MediaError | None = None
    """Why the pool killed the worker."""

    def reason_to_stop(self, worker: "_Worker") -> MediaError | None:
        if self.caller.is_cancelled:
            return _cancelled()
        if time.monotonic() - self.started > self.limits.conversion_timeout:
            return MediaLimitError(
                f"Reading the file took over {self.limits.conversion_timeout:g} seconds. Use a "
                "smaller file, or raise Limits(conversion_timeout=...)."
            )
        if worker.memory() > self.limits.conversion_memory:
            return _out_of_memory(self.limits)
        return None


def _cancelled() -> MediaError:
    return MediaError("Reading the file was cancelled.")


def _out_of_memory(limits: Limits) -> MediaError:
    return MediaLimitError(
        f"Reading the file needs over {limits.conversion_memory / MB:,.0f} MB of memory. Use a "
        "smaller file, or raise Limits(conversion_memory=...)."
    )


class _Pool:
    """Decides which job runs next, and watches those that are running."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.idle: list[_Worker] = []
        self.running: list[_Job] = []
        self._waiting: list[_Job] = []
        self._is_watched = False

    def start(self, job: _Job) -> "_Worker":
        """Wait for the job's turn, and give it a worker."""
        with self.changed:
            self._waiting.append(job)
            try:
                if not self._is_watched:
                    threading.Thread(
                        target=self._watch, name="multimodal-kit-workers", daemon=True
                    ).start()
                    self._is_watched = True
                self.changed.wait_for(lambda: job.caller.is_cancelled or self._next() is job)
            finally:
                self._waiting.remove(job)
                self.changed.notify_all()
            if job.caller.is_cancelled:
                raise _cancelled()
            job.started = time.monotonic()
            self.running.append(job)
            worker = self.idle.pop() if self.idle else None
        if worker and not worker.is_alive():  # the system may have killed it for its memory
            worker.close()
            worker = None
        worker = worker or _Worker()
        job.started, job.worker = time.monotonic(), worker  # starting up is not the file's time
        return worker

    def finish(self, job: _Job) -> None:
        worker = job.worker
        was_long = time.monotonic() - job.started > _WATCH_SECONDS
        is_large = worker and was_long and worker.memory() > _RETIRE_BYTES
        with self.changed:
            if job in self.running:
                self.running.remove(job)
            is_sound = job.is_complete and not job.failure and not is_large
            if worker and is_sound and len(self.idle) < WARM_WORKERS:
                self.idle.append(worker)
                worker = None
            self.changed.notify_all()
        if worker:
            worker.close()

    def _next(self) -> _Job | None:
        """The job to start now: the oldest of the user who has the fewest running."""
        running = Counter(job.caller.user for job in self.running)
        job = min(self._waiting, key=lambda job: running[job.caller.user])
        if len(self.running) < WARM_WORKERS:
            return job
        quick = sum(time.monotonic() - other.started < _SLOW_SECONDS for other in self.running)
        is_stuck = not running[job.caller.user] and quick < WARM_WORKERS
        return job if is_stuck and len(self.running) < _MAX_WORKERS else None

    def _watch(self) -> None:
        """Kill the workers whose jobs must stop. This thread lasts while there are jobs."""
        while True:
            time.sleep(_WATCH_SECONDS)
            with self.changed:
                for job in self.running:
                    if job.worker and not job.failure:
                        job.failure = job.reason_to_stop(job.worker)
                        if job.failure:
                            job.worker.kill()
                self.changed.notify_all()  # jobs may have become slow, or been cancelled
                if not self.running and not self._waiting:
                    self._is_watched = False
                    return


class _WorkerLostError(Exception):
    """The process has ended. The argument is its exit code."""


class _Worker:
    """This side of one worker process."""

    def __init__(self) -> None:
        # It gets this process's import path, so it needs neither `site` (-S) nor the current
        # folder (-P). An editable install may have put the library itself on no path.
        path = os.pathsep.join([*map(str, sys.path), str(Path(__file__).parents[2])])
        try:
            self._process = subprocess.Popen(
                [str(_python()), "-S", "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the application to handle
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise _cannot_start(str(error.strerror)) from error
        assert self._process.stdin
        assert self._process.stdout
        self.pipes = self._process.stdin, self._process.stdout
        try:
            # In a virtual environment on Windows, the process that was started is only a launcher.
            self._pid: int = self.receive()
        except BaseException as error:
            self.close()
            if isinstance(error, _WorkerLostError):
                raise _cannot_start(f"it ended with exit code {error}") from None
            raise

    def send(self, message: object) -> None:
        with suppress(OSError):  # if the process has ended, `receive` says so
            _write(self.pipes[0], message)

    def receive(self) -> Any:
        try:
            return pickle.load(self.pipes[1])
        except (EOFError, pickle.UnpicklingError):
            self.kill()
            raise _WorkerLostError(self._process.wait()) from None

    def memory(self) -> int:
        import psutil

        try:
            return int(psutil.Process(self._pid).memory_info().rss)
        except psutil.Error:  # it has just ended
            return 0

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in self.pipes:
            with suppress(OSError):
                pipe.close()


def _cannot_start(cause: str) -> MediaError:
    return MediaError(
        f"Cannot start {_python()} to read the file: {cause}. "
        "Allow this application to start a process."
    )


def _python() -> str | None:
    """The interpreter to start. With none, as in a frozen application, jobs run in the thread."""
    if getattr(sys, "frozen", False):
        return None
    if Path(sys.executable or "").name.lower().startswith("python"):
        return sys.executable
    # Inside a server such as uWSGI, `sys.executable` is the server.
    beside = Path(sys.exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    return str(beside) if beside.is_file() else None


def _write(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve() -> None:
    """The worker's main loop. It ends when the application does, which closes the pipe."""
    jobs, results = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a reader prints must not get among the results
    warnings.simplefilter("ignore")  # the application's PYTHONWARNINGS may make errors of them
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the user's file
    # A reader builds millions of small objects, which the collector would go through again and
    # again. So it runs seldom during a job, and after each one, while nobody is waiting.
    gc.set_threshold(200_000)
    _write(results, os.getpid())
    while jobs.peek(1):
        _write(results, _do_job(jobs, results))
        gc.collect(1)


def _do_job(jobs: IO[bytes], results: IO[bytes]) -> tuple[str, object]:
    def call_back(number: int, *arguments: object) -> Any:
        _write(results, ("call", (number, arguments)))
        return pickle.load(jobs)

    function, args, callbacks, seconds = pickle.load(jobs)
    # The pool keeps the time. This ends the job if the application has been killed meanwhile.
    faulthandler.dump_traceback_later(min(seconds, 10**6) + 5, exit=True)
    try:
        return "return", function(*args, *(partial(call_back, n) for n in range(callbacks)))
    except (MultimodalKitError, ModuleNotFoundError, MemoryError) as error:
        return "raise", error
    except BaseException as error:  # a panic in Rust is not an `Exception`
        return "raise", ValueError(str(error) or type(error).__name__)
    finally:
        faulthandler.cancel_dump_traceback_later()


@cache
def _threads(pid: int) -> "Executor":
    """One for each process, because a forked child does not inherit the threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_MAX_THREADS, "multimodal-kit-media")


def _leave_workers_to_parent() -> None:
    """After a fork. Two processes that shared a worker would read each other's results."""
    global _pool
    inherited, _pool = _pool, _Pool()
    _inherited.append(inherited)  # collected, it would warn of processes that are still running
    nowhere = os.open(os.devnull, os.O_RDWR)
    for worker in filter(None, [*inherited.idle, *(job.worker for job in inherited.running)]):
        for pipe in worker.pipes:  # held open here, they would keep the worker after its parent
            os.dup2(nowhere, pipe.fileno(), inheritable=False)
    os.close(nowhere)


_pool = _Pool()
_inherited: list[_Pool] = []
_caller = ContextVar[_Caller]("caller")
_thread_places: "WeakValueDictionary[Hashable, Semaphore]" = WeakValueDictionary()
atexit.register(shut_down)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_workers_to_parent)
