"""Files that are added by reference, and stay in the application's bucket, disk or public URL.

The store keeps only the location and checksums. Every later read is checked against those, so a key
never comes to mean other bytes.
"""

import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import BinaryIO, NamedTuple
from urllib.parse import urlsplit

from multimodal_kit import net
from multimodal_kit.assets._backend import StorageBackend
from multimodal_kit.errors import ConfigurationError, DamagedMediaError, MediaError
from multimodal_kit.storage.blobs import Blob
from multimodal_kit.storage.file_blobs import CHUNK, HashedChunks, checked_file
from multimodal_kit.storage.filesystems import Bucket, FileSystem, Folder, failing_as, local_path

_CREDENTIAL = re.compile(r"(?:^|&)[\w.-]*(?:sig|signature|token|key|credential|secret)=", re.I)


class Reference(NamedTuple):
    """Where a file lives. This is a stored format."""

    location: str
    allow_private: bool


def checked_location(location: str | os.PathLike[str]) -> str:
    """The location as it is stored. One that holds a credential is refused."""
    text = os.fspath(location)
    if text.startswith("data:"):
        raise ConfigurationError("A data: URL lives nowhere else. Use Media.from_url(url).")
    if path := local_path(text):
        return str(path)
    parts = urlsplit(text)
    if parts.password or (is_web(text) and (parts.username or _CREDENTIAL.search(parts.query))):
        raise ConfigurationError(
            "A reference is stored, so it cannot hold a password or a signature. Copy the file "
            "with Media.from_url(url), or refer to the object itself, as in s3://bucket/name."
        )
    return text


def is_web(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def file_system_of(location: str, backend: StorageBackend) -> FileSystem:
    path = local_path(location)
    return Folder(path) if path else Bucket(location, backend.options_for(location))


def checksums(file: BinaryIO, size: int) -> tuple[Blob, str]:
    """What `Blobs.put` would return for the file, without storing it."""
    chunks = HashedChunks(file, size)
    for _ in chunks:
        pass
    return Blob(None, size, bytes(chunks.sums)), chunks.digest.hexdigest()


@asynccontextmanager
async def fetched(
    reference: Reference, backend: StorageBackend
) -> AsyncIterator[tuple[BinaryIO, str | None, str | None]]:
    """The file as it is now, with the name and type that its source gives it."""
    location, allow_private = reference
    if is_web(location):
        async with net.download(
            location, limits=backend.limits, allow_private=allow_private
        ) as got:
            yield got.file, got.filename, got.mime_type
        return
    place = file_system_of(location, backend)
    with failing_as(MediaError, f"Cannot read {place}"):
        file = await place.queue.run(lambda: place.open(""))
    with file:
        yield file, location, None


@asynccontextmanager
async def opener(
    reference: Reference, blob: Blob, key: str, backend: StorageBackend
) -> AsyncIterator[Callable[[], BinaryIO]]:
    """A function that opens the file for checked reading.

    Its errors reach models and history, so they name the key and not the location.
    """
    what = f"The file that {key!r} refers to"
    changed = DamagedMediaError(f"{what} has changed since it was added. Add it again.")
    unreadable = DamagedMediaError(f"{what} cannot be read. Check that it is still there.")

    def load(index: int) -> bytes:
        try:
            file.seek(index * CHUNK)
            return file.read(CHUNK)
        except Exception:  # whatever its file system raises
            raise unreadable from None

    async with AsyncExitStack() as stack:
        try:
            file, _, _ = await stack.enter_async_context(fetched(reference, backend))
        except MediaError as error:
            raise unreadable from error
        if file.seek(0, os.SEEK_END) != blob.size:
            raise changed
        yield lambda: checked_file(blob, load, lambda: None, changed)
