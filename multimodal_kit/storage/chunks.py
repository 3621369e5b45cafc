"""Files in chunks, each with a checksum."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

from multimodal_kit.storage.blobs import Blob, read_exactly

CHUNK = 512 * 1024  # part of the stored format
_SUM = 16
_KEPT_CHUNKS = 8  # decoders jump between a file's index and its body


class Tally:
    """A file's chunks. Once they have all been taken, `digest` and `sums` describe it."""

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
    """A seekable file of the chunks that `load` gives by index. A wrong one raises `changed`."""
    return cast(BinaryIO, _CheckedFile(_Chunks(blob, load, close, changed)))


class _Chunks(io.RawIOBase):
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
    """A decoder may take a failed read for the end of the file, or blame the file's format. So
    the failure is raised again when the block ends, and what was made from the file is dropped."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = cast(_Chunks, self.raw).failure
        self.close()
        if failure and failure is not error and (error is None or isinstance(error, Exception)):
            raise failure
