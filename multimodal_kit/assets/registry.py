"""`AssetRegistry`: add files, and find, list and delete them by key.

Each session and each library has one, over the storage that its store shares. Models, tools and
clients name files only by key, and keys resolve only here, so this is also where access ends.
"""

import asyncio
import builtins
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple, Self

from multimodal_kit.assets import keys
from multimodal_kit.assets._backend import Erasure, StorageBackend
from multimodal_kit.assets._ingest import Addition, Writer
from multimodal_kit.assets.asset import ASSET_TYPES, Asset, Home, UrlSigner
from multimodal_kit.assets.source import Media, MediaInput, as_media
from multimodal_kit.errors import AssetKeyError, AssetNotFoundError, ConfigurationError
from multimodal_kit.limits import Limits
from multimodal_kit.messages import AssetInfo, Kind
from multimodal_kit.storage import EncryptionKey, Location, Namespace, asset_sql, erasure
from multimodal_kit.storage.asset_sql import AssetRow
from multimodal_kit.storage.namespaces import claim
from multimodal_kit.storage.sql import Connection

_log = logging.getLogger(__name__)
_STANDALONE = Namespace("default", "assets")
_ROWS_A_STEP = 500  # which take a few milliseconds to parse
_CANDIDATES = 200  # keys that are compared closely with one that is missing
_FindWriter = Callable[["AssetRegistry"], Writer | None]
_LibraryStamps = Callable[[], Awaitable[Mapping[str, str]]]


class _PlaceInStore(NamedTuple):
    backend: StorageBackend
    namespace: Namespace
    library: "AssetRegistry | None" = None
    """The library whose keys resolve here too."""
    writer: _FindWriter | None = None
    """Finds the turn that is under way in this session."""
    stamps: _LibraryStamps | None = None
    """Gives the `stamp_of` each library key that the session's history holds."""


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
        place = _in_store or _PlaceInStore(
            StorageBackend(url, database, storage_options, encryption_key, url_signer, limits),
            _STANDALONE,
        )
        self.backend, self.namespace, self.library, self._writer, self._stamps = place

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
        for_message: bool = False,
    ) -> builtins.list[Asset]:
        """Add several files, with keys in their order. If one is refused, none is added.

        With `for_message`, inside a turn, they outlast it only if it appends a message with them.
        """
        items = [as_media(source) for source in sources]
        kept = {item: asset for item in items if (asset := await self._already_here(item))}
        if new := [item for item in dict.fromkeys(items) if item not in kept]:
            writer = self._writer(self) if self._writer else None
            addition = Addition(self.backend, self.namespace, writer, for_message)
            kept |= zip(new, map(self._asset, await addition.run(new, parents, tool)), strict=True)
        for item in kept:
            if item.alias and item not in new:
                await self.alias(item.alias, kept[item])
        return [kept[item] for item in items]

    async def alias(self, name: str, key: str | Asset) -> None:
        """Make `name` stand for this asset wherever a key does. Call it again to move the name.

        A library's aliases start with `asset_`, as its keys do.
        """
        keys.check_chosen(name, self.namespace)
        asset = await self.get(key if isinstance(key, str) else key.key)
        if isinstance(key, Asset) and key != asset:
            raise AssetNotFoundError(f"That {key.key!r} is another session's. Add it here first.")
        writer = self._writer(self) if self._writer else None
        # Another library may have the same key for another file.
        target = asset.key if self.home_of(asset.key) is self else f"{asset.key} {stamp_of(asset)}"

        def move(db: Connection) -> None:
            claim(db, self.namespace, writer.holder if writer else None)
            asset_sql.set_alias(db, self.namespace, name, target)

        await self.backend.db.write(move)

    async def aliases(self) -> dict[str, str]:
        """This registry's own aliases, each with the key that it stands for now."""
        targets = await self.backend.db.read(asset_sql.aliases, self.namespace)
        return {name: target.split()[0] for name, target in targets.items()}

    async def get(self, key: str) -> Asset:
        """Raises `AssetNotFoundError`, which names the nearest keys."""
        if asset := (await self.find([key])).get(key):
            return asset
        raise AssetNotFoundError(await self.explain_missing(key))

    async def find(self, wanted: Iterable[str]) -> dict[str, Asset]:
        """The assets of those keys and aliases that resolve here, each under the name asked for."""
        by_home: dict[AssetRegistry, list[str]] = {}
        for name in set(wanted):
            if keys.KEY.fullmatch(name):
                by_home.setdefault(self.home_of(name), []).append(name)
        found = dict[str, Asset]()
        for home, names in by_home.items():
            rows, aliased = await self.backend.db.read(asset_sql.find, home.namespace, names)
            assets = {asset.key: asset for asset in home._readable(rows.values())}
            found |= assets if home is self else await self._usable(assets)
            named = await self.find(each.split()[0] for each in aliased.values()) if aliased else {}
            for name, target in aliased.items():
                key, _, stamp = target.partition(" ")
                if key in named and stamp in ("", stamp_of(named[key])):
                    found[name] = named[key]
        return found

    async def list(self, *, rewound: bool = False) -> builtins.list[Asset]:
        """This registry's own assets, oldest first; with `rewound`, also those a rewind removed."""
        rows = await self.backend.db.read(asset_sql.list_live, self.namespace, rewound)
        assets = [*self._readable(rows[:_ROWS_A_STEP])]
        for start in range(_ROWS_A_STEP, len(rows), _ROWS_A_STEP):
            await asyncio.sleep(0)  # so that a large library does not stall other turns
            assets += self._readable(rows[start : start + _ROWS_A_STEP])
        return assets

    async def list_keys(self) -> builtins.list[str]:
        """The keys that resolve here, oldest first, with its library's before its own.

        It is far quicker than `list`, so use it with `find` to page through a large library.
        """
        own = await self.backend.db.read(asset_sql.live_keys, self.namespace)
        if not self.library:
            return own
        stamped = await self._stamps() if self._stamps else {}
        unusable = stamped.keys() - (await self.find(stamped)).keys()
        return [key for key in await self.library.list_keys() if key not in unusable] + own

    async def list_library(self) -> builtins.list[Asset]:
        """Those of its library's assets whose keys resolve here, oldest first."""
        listed = await self.library.list() if self.library else ()
        return [*(await self._usable({asset.key: asset for asset in listed})).values()]

    async def delete(self, key: str) -> Erasure:
        """Erase an asset, what was derived from it and its members. No key is given out again."""
        asset = (await self.find([key])).get(key)
        key = asset.key if asset else key
        if self.home_of(key) is not self:
            raise AssetKeyError(
                f"{key!r} is the library's. Delete it through store.library(owner)."
            )
        if not await self._was_given(key):
            raise AssetNotFoundError(await self.explain_missing(key))
        members = asset.info.members if asset else ()
        return await self.backend.erase(erasure.erase_keys, self.namespace.id, [key, *members])

    async def explain_missing(self, key: str, kind: Kind | None = None) -> str:
        """Why a key gives no asset of this kind, with the nearest keys that do."""
        if found := (await self.find([key])).get(key):
            cause = f"{key!r} is of the kind {found.kind}, not {kind}."
        elif self._stamps and key in await self._stamps():
            cause = f"The asset {key!r} was deleted or has expired, or its library is not open."
        elif await self.home_of(key)._was_given(key):
            cause = f"The asset {key!r} was deleted or has expired."
        else:
            cause = f"There is no asset {key[:100]!r}."
        if not (nearest := await self._nearest_keys(key, kind)):
            return f"{cause} No {kind or 'asset'} is stored here."
        return f"{cause} Nearest keys: {', '.join(nearest)}."

    def home_of(self, key: str) -> "AssetRegistry":
        """Internal: the registry in which a key resolves, which is this one or its library."""
        return self.library if self.library and key.startswith(keys.LIBRARY_PREFIX) else self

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

    async def _nearest_keys(self, key: str, kind: Kind | None) -> builtins.list[str]:
        ranked = await asyncio.to_thread(keys.likeliest_first, key, await self.list_keys())
        candidates = builtins.list[str]()
        for start in range(0, len(ranked), _CANDIDATES):
            found = await self.find(ranked[start : start + _CANDIDATES])
            candidates += (name for name, asset in found.items() if kind in (None, asset.kind))
            if len(candidates) >= _CANDIDATES // 2:
                break
        return keys.nearest(key, candidates)

    async def _was_given(self, key: str) -> bool:
        valid = keys.KEY.fullmatch(key) is not None
        return valid and await self.backend.db.read(asset_sql.is_taken, self.namespace, key)

    async def _already_here(self, item: Media) -> Asset | None:
        """The asset itself, if the item is one that resolves here and needs no copy."""
        for name in (item.key, item.alias):
            if name is not None:
                keys.check_chosen(name, self.namespace)
        if not isinstance(old := item.source, Asset):
            return None
        home = self.home_of(old.key)
        if item.describes_anew or not home.is_same(old.registry):
            _check_copyable(old)
            return None
        await old._locate()
        return old if home is self or await self._usable({old.key: old}) else None

    async def _usable(self, assets: dict[str, Asset]) -> dict[str, Asset]:
        """A library's assets, without those whose keys mean other files in this session's history."""
        stamps = await self._stamps() if self._stamps and assets else {}
        return {k: it for k, it in assets.items() if k not in stamps or stamps[k] == stamp_of(it)}

    def _readable(self, rows: Iterable[AssetRow]) -> Iterator[Asset]:
        """An asset whose row is damaged counts as missing, so that its session can go on."""
        for row in rows:
            try:
                yield self._asset(row)
            except ValueError:
                _log.warning(
                    "An asset's row is damaged and skipped. Run store.maintenance.check()."
                )

    def _asset(self, row: AssetRow) -> Asset:
        info = AssetInfo.model_validate_json(row.info)
        return ASSET_TYPES[info.kind](info, self, row)


def stamp_of(asset: Asset) -> str:
    """Tells a library's asset from another library's of the same key, and reveals nothing of it."""
    return sha256(asset.content_id.encode()).hexdigest()[:16]


def _check_copyable(asset: Asset) -> None:
    """A copy of one-turn media ends with its own turn, which must lie within the original's."""
    home = asset.registry
    is_in_its_turn = isinstance(home, AssetRegistry) and home._writer and home._writer(home)
    if asset.info.this_turn_only and not is_in_its_turn:
        raise ConfigurationError(
            f"{asset.key!r} has this_turn_only=True, so it can be copied only inside its own turn."
        )


def registry_in(
    backend: StorageBackend,
    namespace: Namespace,
    library: AssetRegistry | None = None,
    writer: _FindWriter | None = None,
    stamps: _LibraryStamps | None = None,
) -> AssetRegistry:
    """The registry of one of a store's sessions or libraries."""
    return AssetRegistry(_in_store=_PlaceInStore(backend, namespace, library, writer, stamps))
