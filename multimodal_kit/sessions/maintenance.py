"""The upkeep of a store. All of it is safe while other workers run."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from multimodal_kit._tasks import uninterrupted
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.protocols import FileHost, ProviderFile
from multimodal_kit.sessions import checking, exporting, sweeping
from multimodal_kit.sessions.checking import Problem
from multimodal_kit.sessions.summaries import Page, SessionSummary, session_page
from multimodal_kit.sessions.sweeping import Swept
from multimodal_kit.storage import asset_rows, copying, listing
from multimodal_kit.storage.listing import Filters
from multimodal_kit.storage.spaces import checked_name, owner_id

if TYPE_CHECKING:
    from multimodal_kit.sessions.store import Store


@dataclass(frozen=True)
class Holdings:
    """The originals that are kept for one user, as quotas count them."""

    files: int
    bytes: int


@dataclass(frozen=True)
class Copied:
    rows: int
    damaged: int
    """Files whose bytes were missing or had changed. `check()` names them, in either store."""


class Maintenance:
    def __init__(self, store: "Store") -> None:
        self._store, self._vault = store, store.vault

    async def sessions(
        self, *, limit: int = 50, **filters: Unpack[Filters]
    ) -> Page[SessionSummary]:
        """A page of sessions, the last to be used first."""
        return await session_page(self._vault.db, filters, limit)

    async def holdings(self, user: str) -> Holdings:
        owner = owner_id(checked_name(user, "user id"))
        return Holdings(*await self._vault.db.read(asset_rows.held_by, owner))

    async def export(
        self, path: str | os.PathLike[str], *, user: str, session: str | None = None
    ) -> None:
        """Write a ZIP archive of a user's sessions and library, or of one session. It is not
        encrypted."""
        store = self._store
        names = await self._vault.db.read(listing.names_of, owner_id(checked_name(user, "user id")))
        if not names or (session is not None and session not in filter(None, names)):
            wanted = "nothing" if session is None else f"no session {session!r}"
            raise ConfigurationError(f"The store holds {wanted} of the user {user!r}.")
        sessions = (store.session(id, user=user) for id in names if id and session in (None, id))
        library = store.library(user) if session is None else None
        await exporting.export(Path(path), user, sessions, library)

    async def check(self) -> list[Problem]:
        """Read every history and every file. Damaged renditions are dropped, to be made again."""
        return await checking.check(self._vault)

    async def sweep(self, *, grace: float = 3600) -> Swept:
        """Erase all that has expired or is past retention, and blobs that no row names.

        Blobs younger than `grace` seconds are spared. A writer slower than that gets an error, and
        never a key without its bytes.
        """
        return await sweeping.sweep(self._vault, grace)

    async def copy_to(self, target: "Store") -> Copied:
        """Copy this store, as it is now, into an empty one of any kind, with or without a key."""
        ours, theirs = self._vault, target.vault
        job = asyncio.to_thread(
            copying.copy_store, (ours.db, ours.blobs), (theirs.db, theirs.blobs)
        )
        rows, damaged = await uninterrupted(job)
        return Copied(rows, len(damaged))

    async def rotate_key(self, new_key: bytes | str) -> None:
        """From now on only `new_key` opens the store, and new data goes under a new data key."""
        from multimodal_kit.storage.encryption import checked_keys

        db, (key,) = self._vault.db, checked_keys(new_key)

        def rotate() -> None:
            if (keyring := db.identity().keyring) is None:
                raise ConfigurationError(
                    "This store is not encrypted. Use copy_to(...) to make an encrypted one."
                )
            keyring.keys.append(key)
            db.transact_unsealed(lambda connection: keyring.rotate(connection, key), True)
            db.transact_unsealed(keyring.reload, False)

        await db.run(rotate)
        await db.scrub(thorough=True)  # of the keyring as the old key wrapped it

    async def remove_uploads(self, *adapters: FileHost) -> list[ProviderFile]:
        """Remove erased assets' copies from these adapters' accounts. Returns those still left."""
        return await self._vault.provider_files.remove_pending(*adapters)
