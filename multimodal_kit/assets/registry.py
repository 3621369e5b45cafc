"""Assets by key."""

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from pydantic_core import to_jsonable_python

from multimodal_kit._tasks import together, uninterrupted
from multimodal_kit.assets import keys
from multimodal_kit.assets.asset import ASSET_TYPES, Asset
from multimodal_kit.assets.ingest import Ingested, Ingestion
from multimodal_kit.assets.source import Media, MediaInput
from multimodal_kit.assets.vault import Erasure, Vault
from multimodal_kit.errors import AssetKeyError, AssetNotFoundError, SessionBusyError
from multimodal_kit.limits import Limits
from multimodal_kit.messages import AssetInfo, Kind
from multimodal_kit.storage import Location, Space, asset_rows, erasure
from multimodal_kit.storage.blobs import new_id
from multimodal_kit.storage.database import Connection
from multimodal_kit.storage.spaces import claim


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
        limits: Limits | None = None,
    ) -> None:
        self._bind(Vault(url, database, storage_options, limits), Space("default", "assets"))
        self._owns_vault = True

    @classmethod
    def _within(
        cls,
        vault: Vault,
        space: Space,
        library: "AssetRegistry | None" = None,
        holder: Callable[[], str | None] | None = None,
    ) -> Self:
        registry = cls.__new__(cls)
        registry._bind(vault, space)
        registry.library, registry._holder = library, holder
        return registry

    def _bind(self, vault: Vault, space: Space) -> None:
        self.vault, self.space = vault, space
        self.library: AssetRegistry | None = None
        self._holder: Callable[[], str | None] | None = None
        self._owns_vault = False

    async def add(
        self,
        source: "MediaInput | str",
        key: str | None = None,
        *,
        parents: Sequence[Asset] = (),
        tool: str | None = None,
    ) -> Asset:
        """Check and store a file; a `str` is a local path. An asset from elsewhere is copied.

        With `tool` it is that tool's result, and a chosen key that is taken gets a suffix.
        """
        item = source if isinstance(source, Media) else Media(source)
        item = replace(item, key=key) if key is not None else item
        return (await self.add_all([item], parents=parents, tool=tool))[0]

    async def add_all(
        self,
        sources: Sequence[MediaInput],
        *,
        parents: Sequence[Asset] = (),
        tool: str | None = None,
    ) -> builtins.list[Asset]:
        """Add several files, with keys in their order. If one is refused, none is added."""
        items = [item if isinstance(item, Media) else Media(item) for item in sources]
        kept = {item: asset for item in items if (asset := await self._already_here(item))}
        new = {
            item: Ingestion(self.vault.blobs, new_id(), self.vault.limits)
            for item in items
            if item not in kept
        }
        try:
            infos = [await self._ingest(item, new[item], parents, tool) for item in new]
        except BaseException:
            await uninterrupted(together(ingestion.discard() for ingestion in new.values()))
            raise
        if new:
            kept |= zip(
                new, await uninterrupted(self._commit(list(new.values()), infos)), strict=True
            )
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
            if keys.KEY.fullmatch(key):
                by_home.setdefault(self.home_of(key), []).append(key)
        found = [
            home._asset(row)
            for home, names in by_home.items()
            for row in await self.vault.db.read(asset_rows.find, home.space, names)
        ]
        return {asset.key: asset for asset in found}

    async def list(self) -> builtins.list[Asset]:
        """This registry's own assets, oldest first."""
        rows = await self.vault.db.read(asset_rows.list_live, self.space)
        return [self._asset(row) for row in rows]

    async def delete(self, key: str) -> Erasure:
        """Erase an asset and all that was derived from it. Its key is never given out again."""
        if self.home_of(key) is not self:
            raise AssetKeyError(
                f"{key!r} is the library's. Delete it through store.library(owner)."
            )
        if not await self._was_given(key):
            raise AssetNotFoundError(await self.explain_missing(key))
        return await self.vault.erase(erasure.erase_asset, self.space, key)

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
        nearest = keys.nearest(key, [name for name in kinds if kind in (None, kinds[name])])
        if not nearest:
            return f"{cause} No {kind or 'asset'} is stored here."
        return f"{cause} Nearest keys: {', '.join(nearest)}."

    def home_of(self, key: str) -> "AssetRegistry":
        return self.library if self.library and key.startswith(keys.LIBRARY_PREFIX) else self

    def holds(self, asset: Asset) -> bool:
        """Whether the asset's key names it here too."""
        theirs = asset.registry
        return theirs.vault is self.vault and theirs.space == self.home_of(asset.key).space

    async def aclose(self) -> None:
        if self._owns_vault:
            await self.vault.db.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _was_given(self, key: str) -> bool:
        valid = keys.KEY.fullmatch(key) is not None
        return valid and await self.vault.db.read(asset_rows.is_taken, self.space, key)

    async def _already_here(self, item: Media) -> Asset | None:
        if item.key is not None:
            keys.check_chosen(item.key, self.space)
        elif isinstance(item.source, Asset) and self.holds(item.source):
            await item.source._check_live()
            return item.source
        return None

    async def _ingest(
        self, item: Media, ingestion: Ingestion, parents: Sequence[Asset], tool: str | None
    ) -> AssetInfo:
        if isinstance(origin := item.source, Asset):
            item = _described_like(item, origin)
            async with origin.open() as file:
                return _describe(item, await ingestion.run(item, file), parents, tool)
        return _describe(item, await ingestion.run(item, origin), parents, tool)

    async def _commit(
        self, ingestions: Sequence[Ingestion], infos: Sequence[AssetInfo]
    ) -> builtins.list[Asset]:
        holder = self._holder() if self._holder else None

        def insert_all(db: Connection) -> list[asset_rows.AssetRow]:
            claim(db, self.space, holder)
            return [
                self._insert(db, new.name, info)
                for new, info in zip(ingestions, infos, strict=True)
            ]

        try:
            rows = await self.vault.db.write(insert_all)
        except (AssetKeyError, SessionBusyError):  # after any other, the rows may have committed
            await together(ingestion.discard() for ingestion in ingestions)
            raise
        for ingestion, row in zip(ingestions, rows, strict=True):
            if row.content != ingestion.name:
                await ingestion.discard()
        return [self._asset(row) for row in rows]

    def _insert(self, db: Connection, blob: str, info: AssetInfo) -> asset_rows.AssetRow:
        key = keys.allocate(db, self.space, info.key, info.tool)
        content = asset_rows.adopt_content(db, self.space.owner, blob, info.digest, info.size)
        stored = info.model_copy(update={"key": key}).model_dump_json(exclude_none=True)
        row = asset_rows.AssetRow(content, stored.encode())
        asset_rows.insert(
            db, self.space, key, row, info.expires_at.timestamp() if info.expires_at else None
        )
        return row

    def _asset(self, row: asset_rows.AssetRow) -> Asset:
        info = AssetInfo.model_validate_json(row.info)
        return ASSET_TYPES[info.kind](info, self, row.content)


def _described_like(item: Media, asset: Asset) -> Media:
    return replace(
        item,
        filename=item.filename or asset.filename or "",
        description=item.description or asset.description,
        mime_type=asset.mime_type,
        metadata=item.metadata or asset.metadata,
    )


def _describe(
    item: Media, found: Ingested, parents: Sequence[Asset], tool: str | None
) -> AssetInfo:
    """The asset's description; its key is empty unless one was chosen."""
    now, life = datetime.now(UTC), item.expires_in
    if isinstance(life, int | float):
        life = timedelta(seconds=life)
    return AssetInfo(
        **found.measures.__dict__,
        key=item.key or "",
        size=found.size,
        digest=found.digest,
        created_at=now,
        expires_at=None if life is None else now + life,
        filename=found.filename,
        description=item.description,
        tool=tool,
        parents=tuple(dict.fromkeys(parent.key for parent in parents)),
        replaces=_replaced(item, found.measures.kind, parents),
        metadata=to_jsonable_python(dict(item.metadata)),
    )


def _replaced(item: Media, kind: Kind, parents: Sequence[Asset]) -> tuple[str, ...]:
    chosen = item.replaces
    if chosen is True:
        first = next((parent for parent in parents if parent.kind == kind), None)
        return (first.key,) if first and first.info.tool else ()
    named = [chosen] if isinstance(chosen, str | Asset) else chosen or ()
    return tuple(old if isinstance(old, str) else old.key for old in named)
