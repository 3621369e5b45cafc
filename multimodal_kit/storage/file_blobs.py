"""Blobs in a folder or a bucket, verified as they are read, and encrypted if the store is.

A file is handled in chunks, each with its own checksum and encryption. So any range of a large
video can be read and verified without the rest, and memory does not grow with the file.
"""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import BinaryIO, cast

from multimodal_kit.errors import DamagedMediaError, StorageError
from multimodal_kit.storage.blobs import NAME_DIGITS, OWNER_DIGITS, Blob, read_exactly
from multimodal_kit.storage.database import Database
from multimodal_kit.storage.filesystems import FileSystem, failing_as
from multimodal_kit.storage.work_queue import made_progress

CHUNK = 512 * 1024  # part of the stored format
_SUM = 16
_KEPT_CHUNKS = 8  # decoders jump between a file's index and its body
_NAME = re.compile(f"[0-9a-f]{{{NAME_DIGITS}}}")
_REMEDY = "Add the same file again, restore it from a backup, or delete the asset."


class FileBlobs:
    """Keeps each blob at `blobs/STORE/OWNER/NAME`.

    The store's id is in the path so that a sweep that is given the wrong database cannot take
    another store's blobs for orphans.
    """

    def __init__(self, files: FileSystem, db: Database) -> None:
        self._files, self._db, self.queue = files, db, files.queue

    def put(self, name: str, file: BinaryIO, size: int) -> tuple[Blob, str]:
        hashed = HashedChunks(file, size)
        chunks: Iterable[bytes] = hashed
        if keyring := self._db.identity().keyring:
            chunks = (keyring.seal_chunk(name, index, chunk) for index, chunk in enumerate(hashed))
        with self._failing():
            self._files.write(self._path(name), chunks)
        return Blob(name, size, bytes(hashed.sums)), hashed.digest.hexdigest()

    def open(self, blob: Blob, what: str) -> BinaryIO:
        name = blob.name or ""
        stride, decode = self._decoding(name)
        missing = DamagedMediaError(f"The stored bytes of {what} are missing. {_REMEDY}")
        changed = DamagedMediaError(f"The stored bytes of {what} have changed. {_REMEDY}")
        with self._failing():
            try:
                file = self._files.open(self._path(name))
            except FileNotFoundError:
                raise missing from None

        def load(index: int) -> bytes:
            with self._failing():
                file.seek(index * stride)
                return decode(index, file.read(stride))

        return checked_file(blob, load, file.close, changed)

    def remove(self, name: str) -> None:
        with self._failing():
            self._files.remove(self._path(name))

    def names(self, owner_id: str | None) -> Iterator[str]:
        store, keyring = self._db.identity()
        with self._failing():
            folders = [self._folder(owner_id)] if owner_id else self._files.list(f"blobs/{store}")
            for folder in folders:
                owner = keyring.owner_of(folder) if keyring else folder
                names = (f"{owner}{rest}" for rest in self._files.list(f"blobs/{store}/{folder}"))
                yield from filter(_NAME.fullmatch, names)

    def remove_folder(self, owner_id: str) -> None:
        with self._failing():
            self._files.remove_folder(self._path(owner_id).rstrip("/"))

    def sign(self, name: str, seconds: int, mime_type: str) -> str | None:
        if self._db.identity().keyring:
            return None
        with self._failing():
            return self._files.sign(self._path(name), seconds, mime_type)

    def _decoding(self, name: str) -> tuple[int, Callable[[int, bytes], bytes]]:
        """The size of a stored chunk, and how to get its plain bytes."""
        keyring = self._db.identity().keyring
        if keyring is None:
            return CHUNK, lambda index, data: data

        from multimodal_kit.storage.encryption import CHUNK_OVERHEAD

        return CHUNK + CHUNK_OVERHEAD, partial(keyring.unseal_chunk, name)

    def _folder(self, owner_id: str) -> str:
        keyring = self._db.identity().keyring
        return keyring.folder_of(owner_id) if keyring else owner_id

    def _path(self, name: str) -> str:
        folder = self._folder(name[:OWNER_DIGITS])
        return f"blobs/{self._db.identity().id}/{folder}/{name[OWNER_DIGITS:]}"

    def _failing(self) -> AbstractContextManager[None]:
        made_progress()  # each step begins here, so the one before it has ended
        return failing_as(StorageError, f"The media store {self._files} failed")


# Checksums by chunk. Files that are only referenced use these too.


class HashedChunks:
    """Iterates over a file's chunks. After the last, `digest` and `sums` describe the whole file."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self.digest, self.sums = hashlib.sha256(), bytearray()

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, self._size, CHUNK):
            chunk = read_exactly(self._file, min(CHUNK, self._size - start))
            self.digest.update(chunk)
            self.sums += (hashlib.sha256(chunk) if start else self.digest).digest()[:_SUM]
            yield chunk


def checked_file(
    blob: Blob, load: Callable[[int], bytes], close: Callable[[], None], changed: Exception
) -> BinaryIO:
    """A seekable file over the chunks that `load` gives by index.

    Reading a chunk that fails its checksum raises `changed`.
    """
    return cast(BinaryIO, _CheckedFile(_Chunks(blob, load, close, changed)))


class _Chunks(io.RawIOBase):
    """The unbuffered side of `checked_file`. It keeps the last few chunks that were verified."""

    def __init__(
        self,
        blob: Blob,
        load: Callable[[int], bytes],
        close: Callable[[], None],
        changed: Exception,
    ) -> None:
        self._blob, self._load, self._close, self._changed = blob, load, close, changed
        self._position = 0
        self._kept: dict[int, bytes] = {}
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError("Cannot seek to before the start of the file.")
        self._position = position
        return position

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        piece = self._piece(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        whole = io.BytesIO()  # it gives up its buffer without a copy
        while piece := self._piece(CHUNK):
            whole.write(piece)
        return whole.getvalue()

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._kept.clear()
            self._close()

    def _piece(self, most: int) -> memoryview:
        if self._position >= self._blob.size:
            return memoryview(b"")
        index, start = divmod(self._position, CHUNK)
        chunk = self._kept[index] = self._kept.pop(index, b"") or self._verified(index)
        if len(self._kept) > _KEPT_CHUNKS:
            del self._kept[next(iter(self._kept))]
        piece = memoryview(chunk)[start : start + most]
        self._position += len(piece)
        return piece

    def _verified(self, index: int) -> bytes:
        try:
            chunk = self._load(index)
            expected = self._blob.sums[index * _SUM : (index + 1) * _SUM]
            if hashlib.sha256(chunk).digest()[:_SUM] != expected:
                raise self._changed
        except Exception as error:
            self.failure = error
            raise
        return chunk


class _CheckedFile(io.BufferedReader):
    """Raises a failed read again when its `with` block ends.

    A decoder may take the failure for the end of the file, or blame the file's format. Raising
    again makes sure that nothing made from a damaged file is kept.
    """

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = cast(_Chunks, self.raw).failure
        self.close()
        if failure and failure is not error and (error is None or isinstance(error, Exception)):
            raise failure
