"""Blobs in a folder or a bucket: verified as they are read, and encrypted if the store is."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import BinaryIO

from multimodal_kit.errors import DamagedMediaError, StorageError
from multimodal_kit.storage.blobs import OWNER_DIGITS, Blob
from multimodal_kit.storage.chunks import CHUNK, Tally, checked_file
from multimodal_kit.storage.database import Database
from multimodal_kit.storage.places import Place, failing_as

_NAME = re.compile(r"[0-9a-f]{57}")
_REMEDY = "Add the same file again, restore it from a backup, or delete the asset."


class LastingBlobs:
    """Each is at `blobs/STORE/OWNER/NAME`. With the store's id in the path, a sweep that is given
    the wrong database cannot take another store's blobs for orphans."""

    def __init__(self, place: Place, db: Database) -> None:
        self._place, self._db = place, db

    def put(self, name: str, file: BinaryIO, size: int) -> tuple[Blob, str]:
        tally = Tally(file, size)
        chunks: Iterable[bytes] = tally
        if keyring := self._db.identity().keyring:
            chunks = (keyring.seal_chunk(name, index, chunk) for index, chunk in enumerate(tally))
        with self._failing():
            self._place.write(self._path(name), chunks)
        return Blob(name, size, bytes(tally.sums)), tally.digest.hexdigest()

    def open(self, blob: Blob, what: str) -> BinaryIO:
        name = blob.name or ""
        stride, decode = self._decoding(name)
        missing = DamagedMediaError(f"The stored bytes of {what} are missing. {_REMEDY}")
        changed = DamagedMediaError(f"The stored bytes of {what} have changed. {_REMEDY}")
        with self._failing():
            try:
                file = self._place.open(self._path(name))
            except FileNotFoundError:
                raise missing from None

        def load(index: int) -> bytes:
            with self._failing():
                file.seek(index * stride)
                return decode(index, file.read(stride))

        return checked_file(blob, load, file.close, changed)

    def remove(self, name: str) -> None:
        with self._failing():
            self._place.remove(self._path(name))

    def names(self, owner_id: str | None) -> Iterator[str]:
        store, keyring = self._db.identity()
        with self._failing():
            folders = [self._folder(owner_id)] if owner_id else self._place.list(f"blobs/{store}")
            for folder in folders:
                owner = keyring.owner_of(folder) if keyring else folder
                names = (f"{owner}{rest}" for rest in self._place.list(f"blobs/{store}/{folder}"))
                yield from filter(_NAME.fullmatch, names)

    def remove_folder(self, owner_id: str) -> None:
        with self._failing():
            self._place.remove_folder(self._path(owner_id).rstrip("/"))

    def sign(self, name: str, seconds: int, mime_type: str) -> str | None:
        if self._db.identity().keyring:
            return None
        with self._failing():
            return self._place.sign(self._path(name), seconds, mime_type)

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
        return failing_as(StorageError, f"The media store {self._place} failed")
