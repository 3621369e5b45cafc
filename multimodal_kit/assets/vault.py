"""What all the registries of one store share."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate

from multimodal_kit._tasks import uninterrupted
from multimodal_kit.assets.derived import DerivedStore
from multimodal_kit.assets.provider_files import ProviderFiles
from multimodal_kit.limits import Limits
from multimodal_kit.protocols import ProviderFile
from multimodal_kit.storage import Location, open_storage
from multimodal_kit.storage.database import Connection, P
from multimodal_kit.storage.erasure import Erased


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
        limits: Limits | None,
    ) -> None:
        self.in_memory = url is None
        self.limits = limits or Limits()
        self.db, self.blobs = open_storage(url, database, storage_options)
        self.derived = DerivedStore(self.db, self.blobs, self.limits.cache_bytes)
        self.provider_files = ProviderFiles(self.db)
        self.on_erasure: list[Callable[[Erased], None]] = []

    async def erase(
        self, rows: Callable[Concatenate[Connection, P], Erased], *args: P.args, **kwargs: P.kwargs
    ) -> Erasure:
        """Remove rows, then all that they named: cached values, blobs and providers' copies."""

        async def locally() -> int:
            erased = await self.db.write(rows, *args, **kwargs)
            self.derived.forget(erased.sources)
            for forget in self.on_erasure:
                forget(erased)
            await asyncio.to_thread(self._remove, erased.blobs)
            return erased.keys

        return Erasure(await uninterrupted(locally()), await self.provider_files.remove_pending())

    def _remove(self, blobs: Sequence[str]) -> None:
        for blob in blobs:
            self.blobs.remove(blob)
