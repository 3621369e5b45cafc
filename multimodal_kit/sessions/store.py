"""Where sessions, assets and traces are kept."""

from collections.abc import Mapping, Sequence
from typing import Any, Self
from weakref import WeakValueDictionary

from multimodal_kit.assets import AssetRegistry, Erasure, Vault
from multimodal_kit.limits import Limits
from multimodal_kit.sessions.hold import Waiters
from multimodal_kit.sessions.log import Log
from multimodal_kit.sessions.session import Session
from multimodal_kit.sessions.traces import Traces
from multimodal_kit.storage import Location, Space, erasure
from multimodal_kit.storage.cache import Cache
from multimodal_kit.storage.spaces import checked_name
from multimodal_kit.tracing import SpanSink


class Store:
    """`Store()` is in memory and `Store("./data")` in a folder. Nothing is opened until first use.

    `url` holds the media, and may be any fsspec URL; `database` holds the rest. `sinks` hear of each
    span, whether or not `traces` keeps it.
    """

    def __init__(
        self,
        url: Location | None = None,
        *,
        database: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        traces: bool = True,
        sinks: Sequence[SpanSink] = (),
    ) -> None:
        self.vault = Vault(url, database, storage_options, limits)
        self.limits = self.vault.limits
        self.traces = Traces(self.vault, traces)
        self.sinks = sinks
        self.waiters: Waiters = {}
        self._logs = _Logs(self.vault)

    def session(
        self, id: str, *, user: str, library: "str | AssetRegistry | None" = None
    ) -> Session:
        """This user's session of this id, new or not. It sees `library`, given by owner or as is."""
        space = Space(checked_name(user, "user id"), checked_name(id, "session id"))
        return Session(self, space, self.library(library) if isinstance(library, str) else library)

    def library(self, owner: str) -> AssetRegistry:
        """A user's or a team's assets, which outlive sessions. Their keys start with `asset_`."""
        return AssetRegistry._within(self.vault, Space(checked_name(owner, "library owner"), ""))

    async def delete_user(self, user: str) -> Erasure:
        """Erase a user's sessions, library and traces."""
        return await self.vault.erase(erasure.erase_owner, checked_name(user, "user id"))

    def log_of(self, space: Space) -> Log:
        return self._logs.of(space)

    async def aclose(self) -> None:
        await self.vault.db.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()


class _Logs:
    """One reading of each log that is in use or was lately."""

    def __init__(self, vault: Vault) -> None:
        self._db = vault.db
        self._in_use = WeakValueDictionary[str, Log]()
        self._recent = Cache[str, Log](vault.limits.cached_sessions)
        vault.on_erasure.append(self._forget)

    def of(self, space: Space) -> Log:
        log = self._in_use.get(space.id) or self._in_use.setdefault(space.id, Log(self._db, space))
        self._recent.put(space.id, log)
        return log

    def _forget(self, erased: erasure.Erased) -> None:
        for space in erased.spaces:
            if log := self._in_use.get(space):
                log.forget()
