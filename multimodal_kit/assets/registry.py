"""`AssetRegistry`: add files, and find, list and delete them by key.

Each session and each library has one, over the storage that its store shares. Models, tools and
clients name files only by key, and keys resolve only here, so this is also where access ends.
"""

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from multimodal_kit.assets import _ingest
from multimodal_kit.assets._backend import Erasure, StorageBackend
from multimodal_kit.assets._ingest import Addition, Writer
from multimodal_kit.assets.asset import ASSET_TYPES, Asset, Home, UrlSigner
from multimodal_kit.assets.source import Media, MediaInput, as_media
from multimodal_kit.errors import AssetKeyError, AssetNotFoundError
from multimodal_kit.limits import Limits
from multimodal_kit.messages import AssetInfo, Kind
from multimodal_kit.storage import EncryptionKey, Location, Namespace, asset_sql, erasure
from multimodal_kit.storage.asset_sql import AssetRow

_STANDALONE = Namespace("default", "assets")
_FindWriter = Callable[["AssetRegistry"], Writer | None]


class _PlaceInStore(NamedTuple):
    backend: StorageBackend
    namespace: Namespace
    library: "AssetRegistry | None" = None
    """The library whose keys resolve here too."""
    writer: _FindWriter | None = None
    """Finds the turn that is under way in this session."""


class AssetRegistry:
    """The assets of a session or a library. This is the one place where keys resolve.

    Alone, `AssetRegistry(url)` keeps them in a folder, and `AssetRegistry()` in memory.
    """

    def __init__(
        self,
        url: Location | None = None,
        *,
        database: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        encryption_key: EncryptionKey | None = None,
        url_signer: UrlSigner | None = None,
        limits: Limits | None = None,
        _in_store: _PlaceInStore | None = None,
    ) -> None:
        self.backend, self.namespace, self.library, self._writer = _in_store or _PlaceInStore(
            StorageBackend(url, database, storage_options, encryption_key, url_signer, limits),
            _STANDALONE,
        )

    async def add(
        self,
        source: "MediaInput | str",
        key: str | None = None,
        *,
        parents: Sequence[Asset] = (),
        tool: str | None = None,
    ) -> Asset:
        """Check and store a file; a `str` is a local path. An asset from elsewhere is copied.

        The files inside a mail or a ZIP archive are added too, and `info.members` has their keys.
        With `tool` it is that tool's result, and a chosen key that is taken gets a suffix.
        """
        item = as_media(source) if key is None else replace(as_media(source), key=key)
        return (await self.add_all([item], parents=parents, tool=tool))[0]

    async def add_all(
        self,
        sources: Sequence[MediaInput],
        *,
        parents: Sequence[Asset] = (),
        tool: str | None = None,
    ) -> builtins.list[Asset]:
        """Add several files, with keys in their order. If one is refused, none is added."""
        items = [as_media(source) for source in sources]
        kept = {item: asset for item in items if (asset := await self._already_here(item))}
        if new := [item for item in dict.fromkeys(items) if item not in kept]:
            writer = self._writer(self) if self._writer else None
            rows = await Addition(self.backend, self.namespace, writer).run(new, parents, tool)
            kept |= zip(new, map(self._asset, rows), strict=True)
        return [kept[item] for item in items]

    async def get(self, key: str) -> Asset:
        """Raises `AssetNotFoundError`, which names the nearest keys."""
        if asset := (await self.find([key])).get(key):
            return asset
        raise AssetNotFoundError(await self.explain_missing(key))

    async def find(self, wanted: Iterable[str]) -> dict[str, Asset]:
        """The assets of those keys that resolve here."""
        by_home: dict[AssetRegistry, list[str]] = {}
        for key in set(wanted):
            if _ingest.KEY.fullmatch(key):
                by_home.setdefault(self.home_of(key), []).append(key)
        found = [
            home._asset(row)
            for home, names in by_home.items()
            for row in await self.backend.db.read(asset_sql.find, home.namespace, names)
        ]
        return {asset.key: asset for asset in found}

    async def list(self) -> builtins.list[Asset]:
        """This registry's own assets, oldest first."""
        rows = await self.backend.db.read(asset_sql.list_live, self.namespace)
        return [self._asset(row) for row in rows]

    async def delete(self, key: str) -> Erasure:
        """Erase an asset, what was derived from it and its members. No key is given out again."""
        if self.home_of(key) is not self:
            raise AssetKeyError(
                f"{key!r} is the library's. Delete it through store.library(owner)."
            )
        if not await self._was_given(key):
            raise AssetNotFoundError(await self.explain_missing(key))
        members = [m for asset in (await self.find([key])).values() for m in asset.info.members]
        return await self.backend.erase(erasure.erase_keys, self.namespace.id, [key, *members])

    async def explain_missing(self, key: str, kind: Kind | None = None) -> str:
        """Why a key gives no asset of this kind, with the nearest keys that do."""
        live = [*await self.list(), *(await self.library.list() if self.library else ())]
        kinds = {asset.key: asset.kind for asset in live}
        if key in kinds:
            cause = f"{key!r} is of the kind {kinds[key]}, not {kind}."
        elif await self.home_of(key)._was_given(key):
            cause = f"The asset {key!r} was deleted or has expired."
        else:
            cause = f"There is no asset {key[:100]!r}."
        nearest = _ingest.nearest(key, [name for name in kinds if kind in (None, kinds[name])])
        if not nearest:
            return f"{cause} No {kind or 'asset'} is stored here."
        return f"{cause} Nearest keys: {', '.join(nearest)}."

    def home_of(self, key: str) -> "AssetRegistry":
        """Internal: the registry in which a key resolves, which is this one or its library."""
        return self.library if self.library and key.startswith(_ingest.LIBRARY_PREFIX) else self

    def is_same(self, other: Home) -> bool:
        """Internal: whether both stand for one session or library of one store."""
        return other is self or (
            other.backend is self.backend and other.namespace == self.namespace
        )

    async def aclose(self) -> None:
        if self.namespace is _STANDALONE:  # any other shares its store's database
            await self.backend.db.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _was_given(self, key: str) -> bool:
        valid = _ingest.KEY.fullmatch(key) is not None
        return valid and await self.backend.db.read(asset_sql.is_taken, self.namespace, key)

    async def _already_here(self, item: Media) -> Asset | None:
        """The asset itself, if the item is one that resolves here and needs no copy."""
        if item.key is not None:
            _ingest.check_chosen(item.key, self.namespace)
        old = item.source
        if not isinstance(old, Asset) or item.describes_anew:
            return None
        if not self.home_of(old.key).is_same(old.registry):
            return None
        await old._locate()
        return old

    def _asset(self, row: AssetRow) -> Asset:
        info = AssetInfo.model_validate_json(row.info)
        return ASSET_TYPES[info.kind](info, self, row)


def registry_in(
    backend: StorageBackend,
    namespace: Namespace,
    library: AssetRegistry | None = None,
    writer: _FindWriter | None = None,
) -> AssetRegistry:
    """The registry of one of a store's sessions or libraries."""
    return AssetRegistry(_in_store=_PlaceInStore(backend, namespace, library, writer))
