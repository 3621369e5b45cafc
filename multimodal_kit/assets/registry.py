"""Assets by key."""

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Protocol, Self

from pydantic_core import to_jsonable_python

from multimodal_kit._tasks import together, uninterrupted
from multimodal_kit.assets import keys
from multimodal_kit.assets.asset import ASSET_TYPES, Asset
from multimodal_kit.assets.ingest import Ingested, Ingestion
from multimodal_kit.assets.source import Media, MediaInput
from multimodal_kit.assets.vault import Erasure, UrlSigner, Vault
from multimodal_kit.errors import (
    AssetKeyError,
    AssetNotFoundError,
    ConfigurationError,
    LimitError,
    SessionBusyError,
)
from multimodal_kit.limits import Limits
from multimodal_kit.messages import AssetInfo, Kind
from multimodal_kit.storage import EncryptionKey, Location, Space, asset_rows, erasure
from multimodal_kit.storage.asset_rows import AssetRow, Content
from multimodal_kit.storage.blob_rows import SweptError
from multimodal_kit.storage.database import Connection
from multimodal_kit.storage.spaces import claim

_STANDALONE = Space("default", "assets")
_REFUSALS = (AssetKeyError, LimitError, SessionBusyError, SweptError)


class Writer(Protocol):
    """The turn in which something is added."""

    holder: str
    has_own_media: bool
    """Whether it must erase anything when it ends."""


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
    ) -> None:
        vault = Vault(url, database, storage_options, encryption_key, url_signer, limits)
        self._bind(vault, _STANDALONE)
        self._owns_vault = True

    @classmethod
    def _within(
        cls,
        vault: Vault,
        space: Space,
        library: "AssetRegistry | None" = None,
        writer: Callable[[], Writer | None] | None = None,
    ) -> Self:
        registry = cls.__new__(cls)
        registry._bind(vault, space)
        registry.library, registry._writer = library, writer
        return registry

    def _bind(self, vault: Vault, space: Space) -> None:
        self.vault, self.space = vault, space
        self.library: AssetRegistry | None = None
        self._writer: Callable[[], Writer | None] | None = None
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
            item: Ingestion(self.vault, self.space.owner_id) for item in items if item not in kept
        }
        writer = self._writer() if self._writer else None
        if any(item.this_turn_only for item in new):
            if writer is None:
                raise ConfigurationError(
                    "Media with this_turn_only=True needs a turn. Pass it to the agent, or add it "
                    "to session.assets inside `async with session.turn():`."
                )
            writer.has_own_media = True
        try:
            stored = [await self._ingest(item, new[item], parents, tool) for item in new]
        except BaseException:
            await uninterrupted(together(ingestion.discard() for ingestion in new.values()))
            raise
        if new:
            kept |= zip(new, await uninterrupted(self._commit(stored, writer)), strict=True)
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
        return await self.vault.erase(erasure.erase_keys, self.space.id, [key])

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

    async def aclose(self) -> None:
        if self._owns_vault:
            await self.vault.db.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _holds(self, asset: Asset) -> bool:
        """Whether the asset's key names it here too."""
        theirs = asset.registry
        return theirs.vault is self.vault and theirs.space == self.home_of(asset.key).space

    async def _was_given(self, key: str) -> bool:
        valid = keys.KEY.fullmatch(key) is not None
        return valid and await self.vault.db.read(asset_rows.is_taken, self.space, key)

    async def _already_here(self, item: Media) -> Asset | None:
        if item.key is not None:
            keys.check_chosen(item.key, self.space)
        elif isinstance(item.source, Asset) and self._holds(item.source):
            await item.source._locate()
            return item.source
        return None

    async def _ingest(
        self, item: Media, ingestion: Ingestion, parents: Sequence[Asset], tool: str | None
    ) -> "_New":
        if isinstance(origin := item.source, Asset):
            item = _described_like(item, origin)
            async with origin.open() as file:
                found = await ingestion.run(item, file)
        else:
            found = await ingestion.run(item, origin)
        return _New(ingestion, found, _describe(item, found, parents, tool), item.this_turn_only)

    async def _commit(self, new: Sequence["_New"], writer: Writer | None) -> builtins.list[Asset]:
        holder, owner_id = writer.holder if writer else None, self.space.owner_id

        def insert_all(db: Connection) -> list[tuple[Asset, Content]]:
            db.lock(owner_id)
            claim(db, self.space, holder)
            added = [self._insert(db, each, holder) for each in new]
            asset_rows.check_quota(db, owner_id, self.vault.limits)
            return added

        try:
            added = await self.vault.db.write(insert_all)
        except _REFUSALS:  # after any other error, the rows may have committed
            await together(each.ingestion.discard() for each in new)
            raise
        for each, (_, content) in zip(new, added, strict=True):
            spare = each.found.blob.name
            if spare != content.blob.name and not await self.vault.mend(content, spare):
                await each.ingestion.discard()
        return [asset for asset, _ in added]

    def _insert(self, db: Connection, new: "_New", holder: str | None) -> tuple[Asset, Content]:
        found, expiry = new.found, new.info.expires_at
        key = keys.allocate(db, self.space, new.info.key, new.info.tool)
        content = asset_rows.adopt_content(
            db, self.space.owner_id, found.blob, found.digest, found.location
        )
        stored = new.info.model_copy(update={"key": key}).model_dump_json(exclude_none=True)
        row = AssetRow(content.id, stored.encode(), found.location)
        turn = holder if new.this_turn_only else None
        asset_rows.insert(db, self.space, key, row, expiry.timestamp() if expiry else None, turn)
        return self._asset(row), content

    def _asset(self, row: AssetRow) -> Asset:
        info = AssetInfo.model_validate_json(row.info)
        return ASSET_TYPES[info.kind](info, self, row)


class _New(NamedTuple):
    """A file that is stored, and has no row yet."""

    ingestion: Ingestion
    found: Ingested
    info: AssetInfo
    this_turn_only: bool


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
        size=found.blob.size,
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
