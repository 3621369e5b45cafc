"""Blobs: the bytes of files, each written once under a name that is never used again.

Because a blob never changes, readers need no locks and a backup can copy blobs at any time. This
module has the interface and its implementation in memory; `file_blobs` has the lasting one.
"""

import hashlib
import io
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

from multimodal_kit.errors import DamagedMediaError, MediaError
from multimodal_kit.storage.work_queue import WorkQueue

T = TypeVar("T")
OWNER_DIGITS = 24
"""The length of an owner's id, with which ids of namespaces and contents and blobs' names start."""
NAME_DIGITS = 57


class Blob(NamedTuple):
    name: str | None
    size: int
    sums: bytes
    """A checksum for each chunk, so that any range can be verified as it is read."""


def new_blob_name(source: str) -> str:
    """A new name, which holds the owner's id (the start of `source`) and the time."""
    return f"{source[:OWNER_DIGITS]}{int(time.time()):09x}{os.urandom(12).hex()}"


def written_at(name: str) -> int:
    """The Unix time in a blob's name."""
    return int(name[OWNER_DIGITS : OWNER_DIGITS + 9], 16)


class Blobs(Protocol):
    """A place for blobs. Every method may block, so call it in a thread or through `off_loop`."""

    @property
    def queue(self) -> WorkQueue | None:
        """Where its blocking work waits, or `None` if nothing can block."""

    def put(self, name: str, file: BinaryIO, size: int) -> tuple[Blob, str]:
        """Store the next `size` bytes of `file` durably. Returns the blob and its SHA-256."""

    def open(self, blob: Blob, what: str) -> BinaryIO:
        """A seekable file that gives the stored bytes or raises. Its errors call the blob `what`."""

    def remove(self, name: str) -> None: ...

    def names(self, owner_id: str | None) -> Iterator[str]:
        """The names of one owner's blobs or of all, whether or not a row names them."""

    def remove_folder(self, owner_id: str) -> None:
        """Remove an owner's folder, if it is empty."""

    def sign(self, name: str, seconds: int, mime_type: str) -> str | None:
        """A URL that serves the blob for `seconds`, or `None` if this place cannot make one."""


class MemoryBlobs:
    """fsspec's memory file system is shared by the whole process; this belongs to one store."""

    queue = None

    def __init__(self) -> None:
        self._blobs: dict[str | None, bytes] = {}

    def put(self, name: str, file: BinaryIO, size: int) -> tuple[Blob, str]:
        data = read_exactly(file, size)  # from a BytesIO, the caller's own bytes and not a copy
        self._blobs[name] = data
        return Blob(name, size, b""), hashlib.sha256(data).hexdigest()

    def open(self, blob: Blob, what: str) -> BinaryIO:
        if (data := self._blobs.get(blob.name)) is None:
            raise DamagedMediaError(f"The bytes of {what} are missing.")
        return io.BytesIO(data)

    def remove(self, name: str) -> None:
        self._blobs.pop(name, None)

    def names(self, owner_id: str | None) -> Iterator[str]:
        return iter(())  # no writer can die and leave one behind

    def remove_folder(self, owner_id: str) -> None:
        pass

    def sign(self, name: str, seconds: int, mime_type: str) -> None:
        return None


async def off_loop(blobs: Blobs, work: Callable[..., T], *args: Any) -> T:
    """Run light work on blobs: in their own queue, unless they are in memory."""
    return await blobs.queue.run(partial(work, *args)) if blobs.queue else work(*args)


def read_exactly(file: BinaryIO, size: int) -> bytes:
    try:
        parts = [file.read(size)]
        while (size := size - len(parts[-1])) and parts[-1]:
            parts.append(file.read(size))
    except OSError as error:
        raise MediaError(f"The file could not be read: {error.strerror or error}.") from error
    if size:
        raise MediaError("The file shrank while it was being read. Add it once it is complete.")
    return b"".join(parts)
