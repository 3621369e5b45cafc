"""Where bytes are kept."""

import asyncio
import hashlib
import io
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

from multimodal_kit.errors import DamagedMediaError, MediaError

T = TypeVar("T")
OWNER_DIGITS = 24
"""The id of a space or a content, and the name of a blob, all start with their owner's id."""


class Blob(NamedTuple):
    name: str | None
    size: int
    sums: bytes
    """A checksum for each chunk, so that any range can be verified as it is read."""


def new_blob_name(source: str) -> str:
    """A name that is never used again, and tells whose the blob is and how old."""
    return f"{source[:OWNER_DIGITS]}{int(time.time()):09x}{os.urandom(12).hex()}"


def written_at(name: str) -> int:
    return int(name[OWNER_DIGITS : OWNER_DIGITS + 9], 16)


class Blobs(Protocol):
    """Every method blocks, so call it in a thread."""

    def put(self, name: str, file: BinaryIO, size: int) -> tuple[Blob, str]:
        """Copy the next `size` bytes. Returns the blob, complete and lasting, and its SHA-256."""

    def open(self, blob: Blob, what: str) -> BinaryIO:
        """A seekable file that gives the right bytes or raises. Errors call it `what`."""

    def remove(self, name: str) -> None: ...

    def names(self, owner_id: str | None) -> Iterator[str]:
        """Of all the blobs that exist, whether or not a row names them."""

    def remove_folder(self, owner_id: str) -> None:
        """If it is empty."""

    def sign(self, name: str, seconds: int, mime_type: str) -> str | None:
        """An address that serves the plain bytes for a while, if there can be one."""


class MemoryBlobs:
    """fsspec's memory file system is shared by the whole process; this belongs to one store."""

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
    """Run light work on blobs: in a thread, unless they are in memory and nothing can block."""
    return work(*args) if isinstance(blobs, MemoryBlobs) else await asyncio.to_thread(work, *args)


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
