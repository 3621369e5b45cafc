"""Where bytes are kept. Every method blocks, so call it in a thread."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, BinaryIO, Protocol, cast

from multimodal_kit.errors import StorageError, redact


def new_id() -> str:
    return os.urandom(16).hex()


class Blobs(Protocol):
    def put(self, name: str, chunks: Iterable[bytes]) -> None:
        """Return once the blob is complete. Nothing names it until then."""

    def open(self, name: str) -> BinaryIO:
        """A seekable file."""

    def remove(self, name: str) -> None: ...


class MemoryBlobs:
    """fsspec's memory file system is shared by the whole process; this belongs to one store."""

    def __init__(self) -> None:
        self._blobs: dict[str, bytes] = {}

    def put(self, name: str, chunks: Iterable[bytes]) -> None:
        self._blobs[name] = b"".join(chunks)

    def open(self, name: str) -> BinaryIO:
        if name not in self._blobs:
            raise StorageError(f"The blob {name} is missing.")
        return io.BytesIO(self._blobs[name])

    def remove(self, name: str) -> None:
        self._blobs.pop(name, None)


class FileBlobs:
    """Blobs under any fsspec URL."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options

    @cached_property
    def _place(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        files, root = url_to_fs(self._url, **self._options)
        return files, f"{root.rstrip('/')}/blobs"

    def put(self, name: str, chunks: Iterable[bytes]) -> None:
        with self._at(name) as (files, path):
            files.makedirs(path.rpartition("/")[0], exist_ok=True)
            with files.open(path, "wb") as file:
                for chunk in chunks:
                    file.write(chunk)

    def open(self, name: str) -> BinaryIO:
        with self._at(name) as (files, path):
            return cast(BinaryIO, files.open(path, "rb"))

    def remove(self, name: str) -> None:
        with self._at(name) as (files, path), suppress(FileNotFoundError):
            files.rm_file(path)

    @contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        files, root = self._place
        try:
            yield files, f"{root}/{name[:2]}/{name}"
        except OSError as error:
            raise StorageError(redact(f"The blob {name} in {self._url}: {error}")) from error
