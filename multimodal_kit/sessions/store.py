"""Where sessions, assets and traces are kept."""

import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from multimodal_kit.assets import AssetRegistry, Erasure, UrlSigner, Vault
from multimodal_kit.assets.registry import registry_in
from multimodal_kit.errors import ConfigurationError, StorageError
from multimodal_kit.limits import Limits
from multimodal_kit.sessions.hold import Queues
from multimodal_kit.sessions.log import Log
from multimodal_kit.sessions.session import Session
from multimodal_kit.sessions.traces import Traces
from multimodal_kit.storage import EncryptionKey, Location, Space, erasure
from multimodal_kit.storage.cache import Cache
from multimodal_kit.storage.spaces import checked_name, owner_id
from multimodal_kit.tracing import SpanSink

if TYPE_CHECKING:
    from multimodal_kit.sessions.maintenance import Maintenance

_EXPIRY_INTERVAL = 60  # seconds
_EXPIRY_BATCH = 20


class Store:
    """`Store()` is in memory and `Store("./data")` in a folder. Nothing is opened until first use.

    `url` holds the media, and may be any fsspec URL; `database` holds the rest. `url_signer` makes
    `asset.signed_url()` where the media's own store cannot. `sinks` hear of each span, whether or
    not `traces` keeps it.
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
        traces: bool = True,
        sinks: Sequence[SpanSink] = (),
    ) -> None:
        self.vault = Vault(url, database, storage_options, encryption_key, url_signer, limits)
        self.limits = self.vault.limits
        self.traces = Traces(self.vault, traces)
        self.sinks = sinks
        self._queues = Queues()
        self._logs = _Logs(self.vault)
        self._next_expiry = time.monotonic() + _EXPIRY_INTERVAL

    @property
    def maintenance(self) -> "Maintenance":
        """Listing, exporting, checking, sweeping and copying."""
        from multimodal_kit.sessions.maintenance import Maintenance

        return Maintenance(self)

    def session(
        self, id: str, *, user: str, library: "str | AssetRegistry | None" = None
    ) -> Session:
        """This user's session of this id, new or not. It sees `library`, given by owner or as is."""
        space = Space(checked_name(user, "user id"), checked_name(id, "session id"))
        if isinstance(library, str):
            library = self.library(library)
        elif library and (library.vault is not self.vault or library.space.name):
            raise ConfigurationError(
                "library= takes an owner's name, or this store's library(owner)."
            )
        return Session(self, space, library)

    def library(self, owner: str) -> AssetRegistry:
        """A user's or a team's assets, which outlive sessions. Their keys start with `asset_`."""
        return registry_in(self.vault, Space(checked_name(owner, "library owner"), ""))

    async def delete_user(self, user: str) -> Erasure:
        """Erase a user's sessions, library and traces. An SQLite file is then rewritten, which
        takes time in proportion to its size."""
        return await self.vault.erase_owner(owner_id(checked_name(user, "user id")))

    async def aclose(self) -> None:
        await self.vault.db.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _expire_if_due(self) -> None:
        """Now and then a turn clears away a little of what has lapsed, so no scheduler is needed."""
        if time.monotonic() > self._next_expiry:
            from multimodal_kit.sessions.sweeping import Swept, expire

            self._next_expiry = time.monotonic() + _EXPIRY_INTERVAL
            with suppress(StorageError):  # this turn went well, and a later one will try again
                if await expire(self.vault, Swept(), _EXPIRY_BATCH):
                    self._next_expiry = 0


class _Logs:
    """One reading of each log that is in use or was lately."""

    def __init__(self, vault: Vault) -> None:
        self._vault = weakref.proxy(vault)  # it holds this in turn
        self._in_use = weakref.WeakValueDictionary[str, Log]()
        self._recent = Cache[str, Log](vault.limits.cached_sessions)
        vault.on_erasure.append(self._forget)

    def of(self, space: Space) -> Log:
        log = self._in_use.get(space.id) or self._in_use.setdefault(
            space.id, Log(self._vault, space)
        )
        self._recent.put(space.id, log)
        return log

    def _forget(self, erased: erasure.Erased) -> None:
        for space in erased.spaces:
            if log := self._in_use.get(space):
                log.forget()
