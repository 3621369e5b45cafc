"""A place for a file while it arrives."""

import io
import os
from importlib.util import find_spec
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, BinaryIO, cast

from multimodal_kit.limits import MB

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_IN_MEMORY = 4 * MB
_BUFFER = 64 * 1024
_BLOCK = 16  # of AES


def spool() -> BinaryIO:
    """A temporary file to write once and then read. A small one stays in memory.

    It is encrypted wherever a store can be, so no caller has to know where the file is going.
    """
    if find_spec("cryptography"):
        return cast(BinaryIO, io.BufferedRandom(_Encrypted(), _BUFFER))
    return cast(BinaryIO, SpooledTemporaryFile(_IN_MEMORY))


class _Encrypted(io.RawIOBase):
    """AES-CTR, which can start at any byte, under a key that only this object ever holds."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._key = os.urandom(32)

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target, start = memoryview(buffer), self._file.tell()
        data = self._xor(start, self._file.read(len(target)))
        target[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._xor(self._file.tell(), self._file.read())

    def write(self, data: "ReadableBuffer") -> int:
        return self._file.write(self._xor(self._file.tell(), bytes(data)))

    def close(self) -> None:
        super().close()
        self._file.close()

    def _xor(self, start: int, data: bytes) -> bytes:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        block, within = divmod(start, _BLOCK)
        stream = Cipher(algorithms.AES(self._key), modes.CTR(block.to_bytes(_BLOCK))).encryptor()
        stream.update(bytes(within))
        return stream.update(data)
