"""From any source to a checked, complete blob."""

import asyncio
import io
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from pydantic_core import to_json

from multimodal_kit import media, net
from multimodal_kit._tasks import uninterrupted
from multimodal_kit.assets.source import Media, Reference, Url, is_picture, is_raw_media
from multimodal_kit.errors import MediaError, StorageError
from multimodal_kit.limits import MB
from multimodal_kit.messages import Measures
from multimodal_kit.storage.blobs import Blob, new_blob_name, off_loop

if TYPE_CHECKING:
    from multimodal_kit.assets.vault import Vault

_CHUNK = 4 * MB
_MAX_FILENAME = 255


class Ingested(NamedTuple):
    measures: Measures
    filename: str | None
    digest: str
    blob: Blob
    location: bytes | None = None


class Ingestion:
    """Writes one source to a new blob of this owner, or raises."""

    def __init__(self, vault: "Vault", owner_id: str) -> None:
        self._vault, self._limits, self.name = vault, vault.limits, new_blob_name(owner_id)
        self._keep: Callable[[BinaryIO, int], tuple[Blob, str]] | None = None
        self._written = False
        self.pages: list[media.Page] = []
        """What inspecting the file had to read, if that is worth keeping."""

    async def run(self, item: Media, source: Any) -> Ingested:
        if isinstance(source, Reference):
            return await self._refer(item, source)
        if not isinstance(source, Url):
            return await self._in_thread(source, item.filename, item.mime_type)
        fetch = net.download(
            source.address, limits=self._limits, allow_private=source.allow_private
        )
        async with fetch as got:
            return await self._in_thread(
                got.file, item.filename or got.filename, item.mime_type or got.mime_type
            )

    async def _refer(self, item: Media, reference: Reference) -> Ingested:
        from multimodal_kit.assets import references
        from multimodal_kit.storage.places import failing_as

        self._keep = references.tally
        async with references.fetched(reference, self._vault) as (file, filename, mime_type):
            with failing_as(MediaError, f"Cannot read {reference.location}"):
                found = await self._in_thread(
                    file, item.filename or filename, item.mime_type or mime_type
                )
        return found._replace(location=to_json(reference))

    async def _in_thread(
        self, source: Any, filename: str | None, mime_type: str | None
    ) -> Ingested:
        # A thread cannot be stopped, and the blob can be cleared away only after it has ended.
        return await uninterrupted(asyncio.to_thread(self._store, source, filename, mime_type))

    def _store(self, source: Any, filename: str | None, mime_type: str | None) -> Ingested:
        with ExitStack() as stack:
            file = self._open(source, stack)
            filename = _base_name(getattr(file, "name", None) if filename is None else filename)
            size = file.seek(0, os.SEEK_END)
            measures = media.inspect(
                file,
                filename=filename,
                mime_type=mime_type,
                limits=self._limits,
                on_pages=self.pages.extend,
            )
            blob, digest = (self._keep or self._put)(file, size)
            if file.seek(0, os.SEEK_END) != size:
                raise MediaError(
                    "The file grew while it was being read. Add it once it is complete."
                )
            return Ingested(measures, filename, digest, blob)

    def _put(self, file: BinaryIO, size: int) -> tuple[Blob, str]:
        self._written = True
        return self._vault.blobs.put(self.name, file, size)

    def _open(self, source: Any, stack: ExitStack) -> BinaryIO:
        """A seekable file. A caller's own is read from its start and left open."""
        if isinstance(source, str | os.PathLike):
            return stack.enter_context(_open_path(os.fspath(source)))
        if isinstance(source, bytes | bytearray | memoryview):
            return io.BytesIO(source)
        if is_picture(source):
            return io.BytesIO(media.encode_image(source))
        if not is_raw_media(source):
            raise TypeError(
                f"{type(source).__name__} is not media. Pass a Path, bytes, a binary file, "
                "a PIL image, Media or an Asset."
            )
        if isinstance(source, io.TextIOBase):
            raise TypeError("The file is open in text mode. Open it with 'rb'.")
        if not (hasattr(source, "seekable") and source.seekable()):
            from multimodal_kit._spool import spool

            stream, source = source, stack.enter_context(spool())
            # `inspect` refuses a copy that has passed the limit.
            while source.tell() <= self._limits.max_bytes and (chunk := stream.read(_CHUNK)):
                source.write(chunk)
        file: BinaryIO = source
        return file

    async def discard(self) -> None:
        if self._written:
            with suppress(StorageError):  # a blob that no row names is swept later
                blobs = self._vault.blobs
                await uninterrupted(off_loop(blobs, blobs.remove, self.name))


def _open_path(path: str) -> BinaryIO:
    if "://" in path[:16] or path.startswith("data:"):
        raise MediaError("That is a URL, not a local path. Use Media.from_url or Media.reference.")
    try:
        return open(os.path.expanduser(path), "rb")
    except OSError as error:
        raise MediaError(f"Cannot read {path[:300]!r}: {error.strerror}.") from error


def _base_name(name: object) -> str | None:
    """A name with no folders, which would tell a provider about the user's machine."""
    if not isinstance(name, str):
        return None
    base = name.replace("\\", "/").rpartition("/")[2]
    return base.encode(errors="replace").decode()[-_MAX_FILENAME:] or None
