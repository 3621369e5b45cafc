"""How every local engine gets its model: downloaded once, converted once, and loaded once.

Downloads stay in Hugging Face's cache. What we convert or copy goes in the library's own cache
folder, under a file lock, so that processes that start together do the work once. `Lazy` loads the
result in a thread on first use, and `default_threads` says how many cores it may then work on.

The packages for downloading are imported only where they are used, because engines that download
nothing, such as OCR, are installed without them.
"""

import asyncio
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar
from urllib.parse import quote

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError, ProviderConnectionError, StorageError

_LAYOUT = "models-1"  # a new number when a converter's output changes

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


def default_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """One for each physical core that this process may use, up to eight."""
    import psutil

    affinity = getattr(os, "sched_getaffinity", None)
    usable = len(affinity(0)) if affinity else os.cpu_count() or 1
    physical: int = psutil.cpu_count(logical=False) or usable
    return max(1, min(usable, physical, *_cpu_quotas(cgroup), 8))


def _cpu_quotas(cgroup: Path) -> Iterator[int]:
    """The whole CPUs that a container's quota allows. It still sees all of the host's cores."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdigit():  # no limit is "max" or -1
                yield int(quota) // int(period)


def cache_folder() -> Path:
    with needs_extra("local", "Keeping a model"):
        from platformdirs import user_cache_path
    return Path(os.environ.get("MULTIMODAL_KIT_CACHE") or user_cache_path("multimodal-kit", False))


def built_once(name: str, build: Callable[[Path], None]) -> Path:
    """The cache folder for `name`, which `build` fills the first time. It is whole or absent."""
    with needs_extra("local", "Keeping a model"):
        from filelock import FileLock
    root = cache_folder()
    folder = root / _LAYOUT / quote(name, safe="")
    if folder.is_dir():
        return folder
    draft = Path(f"{folder}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
                draft.mkdir()
                try:
                    build(draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise StorageError(
            f"Could not keep {name} in {root}: {error}. Set MULTIMODAL_KIT_CACHE to a writable "
            "folder with room for the model."
        ) from error
    return folder


def list_files(repository: str) -> list[str]:
    with _hub(repository) as hub:
        return list(hub.list_repo_files(repository))


def download(repository: str, filename: str) -> Path:
    """One file of a repository. One that the hub's own cache holds needs no network."""
    with _hub(repository) as hub:
        cached = hub.try_to_load_from_cache(repository, filename)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hub.hf_hub_download(repository, filename))


def download_folder(repository: str, filenames: Sequence[str]) -> Path:
    """A folder of the cache with these files of a repository, which need no conversion."""

    def copy(folder: Path) -> None:
        for filename in filenames:
            (folder / filename).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(download(repository, filename), folder / filename)

    return built_once(repository, copy)


@contextmanager
def _hub(repository: str) -> Iterator[ModuleType]:
    """Give the hub's client to a block, and turn its failures there into the library's errors."""
    with needs_extra("local", "Downloading a model"):
        import huggingface_hub
        from huggingface_hub.errors import HFValidationError
    try:
        yield huggingface_hub
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        refused = getattr(answer, "status_code", None) in (401, 403, 404)
        if refused or isinstance(error, HFValidationError):
            raise ConfigurationError(
                f"The Hugging Face hub does not offer the model {repository!r}, or a file that it "
                "needs. Check the name; a gated or private repository needs HF_TOKEN."
            ) from error
        raise ProviderConnectionError(
            f"Could not download {repository} from the Hugging Face hub: {error} "
            "The first use of a model needs the network and free disk space.",
            retryable=True,
        ) from error
