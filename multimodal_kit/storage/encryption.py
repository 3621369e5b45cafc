"""Encryption at rest, for the database's rows and for blobs.

The application's key encrypts only a keyring, which is kept in the database, so rotating it
rewrites one row. The keyring holds one key for names and one data key for each rotation. Names use
AES-SIV, which gives equal results for equal text, so that they can still be looked up. All other
data uses AES-GCM, and says which generation of data key it needs.
"""

import hmac
import logging
import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError, StorageError
from multimodal_kit.storage.sql import Connection, Cursor, one

with needs_extra("encryption", "encryption_key"):
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV

_KEY, _NAME_KEY, _NONCE, _GENERATION, _TAG = 32, 64, 12, 2, 16
CHUNK_OVERHEAD = _GENERATION + _TAG
_log = logging.getLogger("multimodal_kit")


def checked_keys(given: bytes | str | Sequence[bytes | str]) -> list[bytes]:
    """The application's key, or its keys during a rotation, as 32 bytes each."""
    keys: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    with suppress(ValueError):
        keys = [bytes.fromhex(key) if isinstance(key, str) else key for key in keys]
    if not keys or not all(isinstance(key, bytes) and len(key) == _KEY for key in keys):
        raise ConfigurationError(
            "An encryption key is 32 random bytes, or those as 64 hexadecimal digits. Make one "
            "with secrets.token_hex(32)."
        )
    return keys


def new_keyring(key: bytes) -> str:
    return _wrapped(key, os.urandom(_NAME_KEY + _KEY))


def _wrapped(key: bytes, secrets: bytes) -> str:
    return _encrypt(AESGCM(key), secrets).hex()


def _encrypt(cipher: AESGCM, data: bytes) -> bytes:
    nonce = os.urandom(_NONCE)
    return nonce + cipher.encrypt(nonce, data, None)


def _decrypt(cipher: AESGCM, data: bytes) -> bytes:
    return cipher.decrypt(data[:_NONCE], data[_NONCE:], None)


class Keyring:
    """A store's own keys, decrypted with whichever of the application's `keys` fits."""

    def __init__(self, keys: Sequence[bytes], wrapped: str) -> None:
        self.keys = list(keys)
        self._names = AESSIV(self._unwrap(wrapped)[:_NAME_KEY])

    def _unwrap(self, wrapped: str) -> bytes:
        for key in self.keys:
            with suppress(InvalidTag):
                secrets = _decrypt(AESGCM(key), bytes.fromhex(wrapped))
                data_keys = [secrets[at : at + _KEY] for at in range(_NAME_KEY, len(secrets), _KEY)]
                self._generations = [
                    (secret, AESGCM(_derive_key(secret, ""))) for secret in data_keys
                ]
                return secrets
        raise ConfigurationError(
            "The encryption_key is not this store's. If the key has been rotated, use the new one."
        )

    def reload(self, db: Connection) -> bytes:
        return self._unwrap(one(db, "SELECT value FROM settings WHERE name = 'keyring'")[0])

    def rotate(self, db: Connection, key: bytes) -> None:
        """Add a generation of data key, and encrypt the keyring with the application's new `key`.

        Call `reload` once the transaction has committed.
        """
        db.lock(b"keyring".hex())
        wrapped = _wrapped(key, self.reload(db) + os.urandom(_KEY))
        db.execute("UPDATE settings SET value = ? WHERE name = 'keyring'", (wrapped,))

    def encrypting(self, db: Connection) -> Connection:
        return _EncryptedConnection(db, self)

    def folder_of(self, owner_id: str) -> str:
        """The name of an owner's folder of blobs, which does not show the owner's id."""
        return self.hide(owner_id).hex()

    def owner_of(self, folder: str) -> str | None:
        with suppress(InvalidTag, ValueError):
            return self.reveal(bytes.fromhex(folder))
        return None

    def hide(self, name: str) -> bytes:
        """Encrypt a name. The same name always gives the same result."""
        return self._names.encrypt(f" {name}".encode(), None)  # SIV takes no empty text

    def reveal(self, hidden: bytes) -> str:
        return self._names.decrypt(hidden, None)[1:].decode()

    def seal(self, data: bytes) -> bytes:
        """Encrypt a value with the newest data key."""
        number = len(self._generations) - 1
        return number.to_bytes(_GENERATION) + _encrypt(self._generations[number][1], data)

    def unseal(self, data: bytes, db: Connection) -> bytes:
        """Decrypt a value. A changed one comes back empty, so that it costs only its own row."""
        number = int.from_bytes(data[:_GENERATION])
        if number >= len(self._generations):
            self.reload(db)  # another process may have rotated the key
        try:
            return _decrypt(self._generations[number][1], data[_GENERATION:])
        except (InvalidTag, IndexError, ValueError):
            _log.warning("An encrypted value has been changed. Run store.maintenance.check().")
            return b""

    def seal_chunk(self, blob: str, index: int, chunk: bytes) -> bytes:
        """Encrypt one chunk of a blob.

        Each blob has a key of its own and the nonce is the chunk's index, so neither blobs nor
        chunks can be swapped unnoticed.
        """
        number = len(self._generations) - 1
        cipher = AESGCM(_derive_key(self._generations[number][0], blob))
        return number.to_bytes(_GENERATION) + cipher.encrypt(index.to_bytes(_NONCE), chunk, None)

    def unseal_chunk(self, blob: str, index: int, data: bytes) -> bytes:
        """Decrypt one chunk. A changed one comes back empty, and then fails its checksum.

        The keyring needs no reload here. The row that named the blob was encrypted after the chunk
        and has been read already, so the chunk's generation is known.
        """
        try:
            secret, _ = self._generations[int.from_bytes(data[:_GENERATION])]
            cipher = AESGCM(_derive_key(secret, blob))
            return cipher.decrypt(index.to_bytes(_NONCE), memoryview(data)[_GENERATION:], None)
        except (InvalidTag, IndexError):
            return b""


def _derive_key(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, purpose.encode(), "sha256")


class _EncryptedConnection:
    """A connection that encrypts all text and bytes going in, and decrypts them coming out.

    Doing that here, and not in each statement, means that none can forget to.
    """

    def __init__(self, db: Connection, keyring: Keyring) -> None:
        self._db, self._keyring = db, keyring
        self.now, self.lock, self.allow_pauses = db.now, db.lock, db.allow_pauses
        self.note_erasure = db.note_erasure

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        self._cursor = self._db.execute(sql, [self._stored(value) for value in parameters])
        return self

    @property
    def rowcount(self) -> int:
        return self._cursor.rowcount

    def fetchall(self) -> list[Any]:
        try:
            return [tuple(map(self._plain, row)) for row in self._cursor.fetchall()]
        except ConfigurationError:
            raise
        except (InvalidTag, ValueError):
            raise StorageError(
                "An encrypted row has been changed. Restore the database from a backup."
            ) from None

    def _stored(self, value: Any) -> Any:
        if isinstance(value, str):
            return urlsafe_b64encode(self._keyring.hide(value)).decode()
        return self._keyring.seal(value) if isinstance(value, bytes) else value

    def _plain(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._keyring.reveal(urlsafe_b64decode(value))
        if isinstance(value, bytes):
            return self._keyring.unseal(value, self._db)
        return value
