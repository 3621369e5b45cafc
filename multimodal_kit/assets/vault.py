"""What all the registries of one store share."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Concatenate

from multimodal_kit._tasks import together, uninterrupted
from multimodal_kit.assets.derived import DerivedStore
from multimodal_kit.assets.provider_files import ProviderFiles
from multimodal_kit.errors import DamagedMediaError
from multimodal_kit.limits import MB, Limits
from multimodal_kit.protocols import ProviderFile
from multimodal_kit.storage import EncryptionKey, Location, asset_rows, blob_rows, open_storage
from multimodal_kit.storage.blobs import OWNER_DIGITS, Blob, off_loop, written_at
from multimodal_kit.storage.database import Connection, P
from multimodal_kit.storage.erasure import Erased, erase_owner

if TYPE_CHECKING:
    from multimodal_kit.assets.asset import Asset

UrlSigner = Callable[["Asset", int], str | Awaitable[str]]
"""Gives an address at which the application serves an asset for that many seconds."""

_DEFAULT_LIMITS = Limits()
_REMOVERS = 4
_BATCH = 500


@dataclass(frozen=True)
class Erasure:
    """What a deletion did."""

    assets: int
    pending: Sequence[ProviderFile]
    """The store's copies at providers that could not be removed yet."""


class Vault:
    def __init__(
        self,
        url: Location | None,
        database: Location | None,
        storage_options: Mapping[str, Any] | None,
        encryption_key: EncryptionKey | None,
        url_signer: UrlSigner | None,
        limits: Limits | None,
    ) -> None:
        self.in_memory = url is None
        self.limits, self.url_signer = limits or _DEFAULT_LIMITS, url_signer
        self._url, self._options = str(url), storage_options or {}
        self.db, self.blobs = open_storage(
            url, database, self._options, encryption_key, self.limits
        )
        self.derived = DerivedStore(self.db, self.blobs, self.limits.cache_bytes)
        self.provider_files = ProviderFiles(self.db)
        self.on_erasure: list[Callable[[Erased], None]] = []

    def options_for(self, location: str) -> Mapping[str, Any]:
        """`storage_options`, unless they are meant for another kind of file system."""
        protocol, is_url, _ = self._url.partition("://")
        ours = not is_url or protocol == "file" or location.startswith(f"{protocol}://")
        return self._options if ours else {}

    async def erase(
        self, rows: Callable[Concatenate[Connection, P], Erased], *args: P.args, **kwargs: P.kwargs
    ) -> Erasure:
        """Remove rows, then all that they named: cached values, blobs and providers' copies."""

        async def locally() -> int:
            erased = await self.erase_rows(rows, *args, **kwargs)
            await self.remove_erased(erased.owner_id)
            await self.db.scrub(thorough=False)
            return erased.keys

        return Erasure(await uninterrupted(locally()), await self.provider_files.remove_pending())

    async def erase_owner(self, owner_id: str) -> Erasure:
        """`erase`, and also what killed writers and the database's own files still hold."""
        erasure = await self.erase(erase_owner, owner_id)
        await self.remove_orphans(owner_id, 0)
        await off_loop(self.blobs, self.blobs.remove_folder, owner_id)
        await self.db.scrub(thorough=True)
        return erasure

    async def erase_rows(
        self, rows: Callable[Concatenate[Connection, P], Erased], *args: P.args, **kwargs: P.kwargs
    ) -> Erased:
        erased = await self.db.write(rows, *args, **kwargs)
        self.derived.forget(erased.sources)
        for forget in self.on_erasure:
            forget(erased)
        return erased

    async def remove_erased(self, owner_id: str | None) -> int:
        """Remove the blobs of erased rows, with any that an earlier erasure could not."""
        if names := await self.db.read(blob_rows.erased, owner_id):
            await self._remove(names)
            await self.db.write(blob_rows.forget, names)
        return len(names)

    async def remove_orphans(self, owner_id: str | None, grace: float) -> int:
        """Remove the blobs that no row names, unless they were begun in the last `grace` seconds."""
        newest = time.time() - grace if grace else float("inf")
        names, count = (name for name in self.blobs.names(owner_id) if written_at(name) < newest), 0
        while batch := await off_loop(self.blobs, lambda: list(islice(names, _BATCH))):
            orphans = await self.db.write(blob_rows.orphans_among, batch)
            await self._remove(orphans)
            count += len(orphans)
        return count

    async def mend(self, content: asset_rows.Content, spare: str | None) -> bool:
        """Put a new copy of the same bytes in place of a damaged one. False if there is no need."""
        if self.in_memory or not spare or await asyncio.to_thread(self.is_intact, content.blob):
            return False
        mended = await self.db.write(asset_rows.replace_blob, content, spare)
        await self.remove_erased(spare[:OWNER_DIGITS])
        return mended

    def is_intact(self, blob: Blob) -> bool:
        """It blocks."""
        try:
            with self.blobs.open(blob, "a file") as file:
                while file.read(MB):
                    pass
        except DamagedMediaError:
            return False
        return True

    async def _remove(self, names: Sequence[str]) -> None:
        def remove(share: Sequence[str]) -> None:
            for name in share:
                self.blobs.remove(name)

        shares = [names[start::_REMOVERS] for start in range(min(_REMOVERS, len(names)))]
        await together(off_loop(self.blobs, remove, share) for share in shares)
