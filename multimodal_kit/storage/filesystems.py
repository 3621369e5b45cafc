"""Reading and writing files by path, in a local folder or under any fsspec URL.

Every method blocks. Local folders do not go through fsspec, whose local files are neither private
to their owner nor flushed to the disk. A bucket is called through a `WorkQueue` from whichever
thread, because its client takes minutes to give up and cannot be interrupted.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar, cast

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError, MultimodalKitError, redact
from multimodal_kit.limits import MB, Limits
from multimodal_kit.storage.work_queue import WorkQueue, check_abandoned, current_job, made_progress

T = TypeVar("T")
_THREADS = 32
_READ_AHEAD, _PART = 2 * MB, 8 * MB
_S3 = ("s3", "s3a")


class FileSystem(Protocol):
    queue: WorkQueue

    def write(self, path: str, chunks: Iterable[bytes]) -> None: ...

    def open(self, path: str) -> BinaryIO: ...

    def remove(self, path: str) -> None:
        """Remove a file. It is no error if the file is already gone."""

    def remove_folder(self, path: str) -> None: ...

    def list(self, path: str) -> Iterable[str]:
        """The names in a folder; none if it does not exist."""

    def sign(self, path: str, seconds: int, mime_type: str) -> str | None: ...


def local_path(location: str | os.PathLike[str]) -> Path | None:
    """The absolute path of a location, or `None` if it is a URL."""
    text = os.fspath(location).removeprefix("file://").removeprefix("local://")
    return None if "://" in text else Path(text).expanduser().absolute()


@contextmanager
def failing_as(kind: type[MultimodalKitError], what: str) -> Iterator[None]:
    """Raise any other library's error as `kind`, redacted, since it may quote a signed URL."""
    try:
        yield
    except MultimodalKitError:
        raise
    except Exception as error:
        raise kind(redact(f"{what}: {type(error).__name__}: {error}")) from None


def create_private(path: Path) -> BinaryIO:
    """Open a new file for writing, which only its owner can read."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def make_folder(path: Path) -> None:
    """Create a folder and its parents, private to their owner and flushed to the disk."""
    if not path.is_dir():
        if path.parent != path:
            make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _with_progress(chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        check_abandoned()
        yield chunk
        made_progress()


class Folder:
    """A local folder. Once `write` has returned, the file survives a power cut."""

    def __init__(self, root: Path, wait: float = Limits.storage_wait) -> None:
        self._root, self.queue = root, WorkQueue(f"The folder {root}", _THREADS, wait)

    def __str__(self) -> str:
        return str(self._root)

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        target = self._root / path
        make_folder(target.parent)
        with create_private(target) as file:
            file.writelines(_with_progress(chunks))
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(target.parent)

    def open(self, path: str) -> BinaryIO:
        return (self._root / path).open("rb")

    def remove(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    def remove_folder(self, path: str) -> None:
        with suppress(OSError):
            (self._root / path).rmdir()

    def list(self, path: str) -> Iterable[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self._root / path)
        return ()

    def sign(self, path: str, seconds: int, mime_type: str) -> None:
        return None


@lru_cache(maxsize=64)
def _shared_queue(bucket: str) -> WorkQueue:
    return WorkQueue(bucket, _THREADS, Limits.storage_wait)


class Bucket:
    """The files under an fsspec URL. The empty path stands for the URL itself."""

    def __init__(self, url: str, options: Mapping[str, Any], wait: float | None = None) -> None:
        """A store gives `wait`, and has a queue to itself. References to one bucket share one."""
        self._url, self._options = url, dict(options)
        self._is_s3 = url.partition("://")[0] in _S3
        if wait is None:
            self.queue = _shared_queue("/".join(str(self).split("/")[:3]))
        else:
            self.queue = WorkQueue(f"The media store {self}", _THREADS, wait)
        self._systems: dict[int, tuple[Any, str]] = {}
        """By process id, since a client that was made before a fork refuses to work after it."""

    def __str__(self) -> str:
        return redact(self._url)

    def _new_system(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        options = self._options
        if self._is_s3:
            with needs_extra("s3", "An s3:// URL"):
                import s3fs  # noqa: F401

            config = {"signature_version": "s3v4", **options.get("config_kwargs", {})}
            options = {"use_listings_cache": False, **options, "config_kwargs": config}
        try:
            files, root = url_to_fs(self._url, **options)
        except (ImportError, ValueError) as error:
            raise ConfigurationError(redact(f"fsspec cannot open {self}: {error}")) from None
        return files, root.rstrip("/")

    def _call(self, work: Callable[[Any, str], T], path: str) -> T:
        """Run `work` in the queue, with the fsspec file system and the whole path."""

        def job() -> T:
            if (pid := os.getpid()) not in self._systems:
                self._systems[pid] = self._new_system()
            files, root = self._systems[pid]
            return work(files, f"{root}/{path}" if path else root)

        return self.queue.call(job)

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        def write(files: Any, path: str) -> None:
            try:
                opened = files.open(path, "wb", block_size=_PART)
            except FileNotFoundError:  # only where folders exist; on S3 this would create a bucket
                files.makedirs(path.rpartition("/")[0], exist_ok=True)
                opened = files.open(path, "wb", block_size=_PART)
            try:
                with opened as file:
                    for chunk in _with_progress(chunks):
                        file.write(chunk)
            finally:
                if (job := current_job()) and job.is_abandoned:
                    files.rm_file(path)  # it has arrived after its writer's own clean-up

        self._call(write, path)

    def open(self, path: str) -> BinaryIO:
        def opened(files: Any, path: str) -> Any:
            files.invalidate_cache(path)
            return files.open(path, "rb", block_size=_READ_AHEAD)

        return cast(BinaryIO, _QueuedFile(self._call(opened, path), self.queue))

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda files, path: files.rm_file(path), path)

    def remove_folder(self, path: str) -> None:
        if not self._is_s3:
            with suppress(OSError):
                self._call(lambda files, path: files.rmdir(path), path)

    def list(self, path: str) -> Iterable[str]:
        def names(files: Any, path: str) -> Iterable[str]:
            files.invalidate_cache(path)
            return [name.rstrip("/").rpartition("/")[2] for name in files.ls(path, detail=False)]

        with suppress(FileNotFoundError):
            return self._call(names, path)
        return ()

    def sign(self, path: str, seconds: int, mime_type: str) -> str | None:
        headers = {"ResponseContentType": mime_type} if self._is_s3 else {}
        with suppress(NotImplementedError):
            return str(
                self._call(
                    lambda files, path: files.sign(path, expiration=seconds, **headers), path
                )
            )
        return None


class _QueuedFile(io.RawIOBase):
    """A bucket's file, each of whose reads has the queue's deadline."""

    def __init__(self, file: BinaryIO, queue: WorkQueue) -> None:
        self._file, self._queue = file, queue

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        return self._queue.call(partial(self._file.read, size))

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        super().close()
        self._file.close()
