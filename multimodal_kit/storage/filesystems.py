"""Reading and writing files by path, in a local folder or under any fsspec URL.

Every method blocks. Local folders do not go through fsspec, whose local files are neither private
to their owner nor flushed to the disk.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError, MultimodalKitError, redact
from multimodal_kit.limits import MB

_READ_AHEAD, _PART = 2 * MB, 8 * MB
_S3 = ("s3", "s3a")


class FileSystem(Protocol):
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


class Folder:
    """A local folder. Once `write` has returned, the file survives a power cut."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def __str__(self) -> str:
        return str(self._root)

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        target = self._root / path
        make_folder(target.parent)
        with create_private(target) as file:
            file.writelines(chunks)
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


class Bucket:
    """The files under an fsspec URL. The empty path stands for the URL itself."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self._is_s3 = url.partition("://")[0] in _S3

    def __str__(self) -> str:
        return redact(self._url)

    @cached_property
    def _system(self) -> tuple[Any, str]:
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

    def _at(self, path: str) -> tuple[Any, str]:
        files, root = self._system
        return files, f"{root}/{path}" if path else root

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        files, path = self._at(path)
        try:
            opened = files.open(path, "wb", block_size=_PART)
        except FileNotFoundError:  # only where folders exist; on S3 this would create a bucket
            files.makedirs(path.rpartition("/")[0], exist_ok=True)
            opened = files.open(path, "wb", block_size=_PART)
        with opened as file:
            for chunk in chunks:
                file.write(chunk)

    def open(self, path: str) -> BinaryIO:
        files, path = self._at(path)
        files.invalidate_cache(path)
        return cast(BinaryIO, files.open(path, "rb", block_size=_READ_AHEAD))

    def remove(self, path: str) -> None:
        files, path = self._at(path)
        with suppress(FileNotFoundError):
            files.rm_file(path)

    def remove_folder(self, path: str) -> None:
        files, path = self._at(path)
        if not self._is_s3:
            with suppress(OSError):
                files.rmdir(path)

    def list(self, path: str) -> Iterable[str]:
        files, path = self._at(path)
        files.invalidate_cache(path)
        with suppress(FileNotFoundError):
            return [name.rstrip("/").rpartition("/")[2] for name in files.ls(path, detail=False)]
        return ()

    def sign(self, path: str, seconds: int, mime_type: str) -> str | None:
        files, path = self._at(path)
        headers = {"ResponseContentType": mime_type} if self._is_s3 else {}
        with suppress(NotImplementedError):
            return str(files.sign(path, expiration=seconds, **headers))
        return None
