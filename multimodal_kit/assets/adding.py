"""Adding files to a space, all or none: first their blobs, then their rows in one transaction."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Protocol

from pydantic_core import to_jsonable_python

from multimodal_kit._tasks import together, uninterrupted
from multimodal_kit.assets import keys
from multimodal_kit.assets.asset import Asset
from multimodal_kit.assets.ingest import Ingested, Ingestion
from multimodal_kit.assets.pages import keep_pages
from multimodal_kit.assets.source import Media
from multimodal_kit.assets.vault import Vault
from multimodal_kit.errors import AssetKeyError, ConfigurationError, LimitError, SessionBusyError
from multimodal_kit.messages import AssetInfo, Kind
from multimodal_kit.storage import Space, asset_rows
from multimodal_kit.storage.asset_rows import AssetRow, Content
from multimodal_kit.storage.blob_rows import SweptError
from multimodal_kit.storage.database import Connection
from multimodal_kit.storage.spaces import claim

_REFUSALS = (AssetKeyError, LimitError, SessionBusyError, SweptError)


class Writer(Protocol):
    """The turn in which something is added."""

    holder: str
    has_own_media: bool
    """Whether it must erase anything when it ends."""


class _New(NamedTuple):
    """A file that is stored, and has no row yet."""

    ingestion: Ingestion
    found: Ingested
    info: AssetInfo
    this_turn_only: bool


class Adding:
    def __init__(self, vault: Vault, space: Space, writer: Writer | None) -> None:
        self._vault, self._space, self._writer = vault, space, writer
        self._ingestions: list[Ingestion] = []

    async def run(
        self, items: Sequence[Media], parents: Sequence[Asset], tool: str | None
    ) -> list[AssetRow]:
        if any(item.this_turn_only for item in items):
            if self._writer is None:
                raise ConfigurationError(
                    "Media with this_turn_only=True needs a turn. Pass it to the agent, or add it "
                    "to session.assets inside `async with session.turn():`."
                )
            self._writer.has_own_media = True
        try:
            new = [await self._ingest(item, parents, tool) for item in items]
        except BaseException:
            await uninterrupted(self._discard())
            raise
        return await uninterrupted(self._commit(new))

    async def _ingest(self, item: Media, parents: Sequence[Asset], tool: str | None) -> _New:
        self._ingestions.append(ingestion := Ingestion(self._vault, self._space.owner_id))
        if isinstance(origin := item.source, Asset):
            item = _described_like(item, origin)
            async with origin.open() as file:
                found = await ingestion.run(item, file)
        else:
            found = await ingestion.run(item, origin)
        return _New(ingestion, found, _describe(item, found, parents, tool), item.this_turn_only)

    async def _commit(self, new: Sequence[_New]) -> list[AssetRow]:
        try:
            added = await self._vault.db.write(self._insert_all, new)
        except _REFUSALS:  # after any other error, the rows may have committed
            await self._discard()
            raise
        for each, (_, content) in zip(new, added, strict=True):
            spare = each.found.blob.name
            if spare != content.blob.name and not await self._vault.mend(content, spare):
                await each.ingestion.discard()
            if each.ingestion.pages:
                await keep_pages(self._vault, content.id, each.ingestion.pages)
        return [row for row, _ in added]

    def _insert_all(self, db: Connection, new: Sequence[_New]) -> list[tuple[AssetRow, Content]]:
        holder = self._writer.holder if self._writer else None
        db.lock(self._space.owner_id)
        claim(db, self._space, holder)
        added = [self._insert(db, each, holder) for each in new]
        asset_rows.check_quota(db, self._space.owner_id, self._vault.limits)
        return added

    def _insert(self, db: Connection, new: _New, holder: str | None) -> tuple[AssetRow, Content]:
        found, expiry = new.found, new.info.expires_at
        key = keys.allocate(db, self._space, new.info.key, new.info.tool)
        content = asset_rows.adopt_content(
            db, self._space.owner_id, found.blob, found.digest, found.location
        )
        stored = new.info.model_copy(update={"key": key}).model_dump_json(exclude_none=True)
        row = AssetRow(content.id, stored.encode(), found.location)
        turn = holder if new.this_turn_only else None
        asset_rows.insert(db, self._space, key, row, expiry.timestamp() if expiry else None, turn)
        return row, content

    async def _discard(self) -> None:
        await together(ingestion.discard() for ingestion in self._ingestions)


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
