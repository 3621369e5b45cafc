"""Where sessions, assets and traces are kept."""

import builtins
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, Unpack

from multimodal_kit.assets import AssetRegistry, Erasure, StorageBackend, UrlSigner
from multimodal_kit.assets.redactions import UrlRedactions
from multimodal_kit.assets.registry import registry_in
from multimodal_kit.errors import ConfigurationError, StorageError
from multimodal_kit.limits import Limits
from multimodal_kit.sessions.log import Log
from multimodal_kit.sessions.session import Session
from multimodal_kit.sessions.turn import LeaseQueues
from multimodal_kit.storage import (
    EncryptionKey,
    Location,
    Namespace,
    erasure,
    session_sql,
    trace_sql,
)
from multimodal_kit.storage.cache import Cache
from multimodal_kit.storage.namespaces import checked_name, owner_id
from multimodal_kit.storage.trace_sql import KIND_BITS, Ending, Figures
from multimodal_kit.tracing import SpanSink, Trace, dump_trace, load_trace
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.sessions.listing import Page, TraceSummary
    from multimodal_kit.sessions.maintenance import Maintenance
    from multimodal_kit.sessions.session import Session
    from multimodal_kit.storage.trace_sql import Filters


class Traces:
    def __init__(self, backend: StorageBackend, enabled: bool) -> None:
        self._backend, self._enabled = backend, enabled

    async def get(self, trace_id: str, *, user: str | None = None) -> Trace | None:
        """With `user`, another user's trace is not found."""
        if not (trace_id.isascii() and trace_id.isalnum()):
            return None
        owner = None if user is None else owner_id(user)
        data = await self._backend.db.read(trace_sql.find, trace_id, owner)
        return load_trace(data) if data else None

    async def list(
        self, *, session: "Session | None" = None, limit: int = 50, **filters: "Unpack[Filters]"
    ) -> builtins.list[Trace]:
        """Whole traces, the last to end first."""
        from multimodal_kit.sessions.listing import checked_limit
        from multimodal_kit.storage.trace_sql import whole_traces

        namespace = session.namespace.id if session else None
        rows = await self._backend.db.read(whole_traces, namespace, filters, checked_limit(limit))
        return [load_trace(row[-1]) for row in rows]

    async def summaries(
        self, *, session: "Session | None" = None, limit: int = 50, **filters: "Unpack[Filters]"
    ) -> "Page[TraceSummary]":
        """A page of traces' figures, the last to end first. No trace is read for it."""
        from multimodal_kit.sessions.listing import trace_page

        return await trace_page(
            self._backend.db, session.namespace.id if session else None, filters, limit
        )

    async def save(self, session: "Session", trace: Trace) -> None:
        """Keep a finished trace that is not a turn's, unless its session does not exist."""
        usage, library = trace.spans[0].attributes.get("usage"), session.assets.library
        ending = self._ending(trace, usage if isinstance(usage, Usage) else Usage.zero(), (), None)
        await self._backend.db.write(
            session_sql.record_aside,
            session.namespace,
            library.namespace.id if library else None,
            ending,
        )

    def _ending(
        self, trace: Trace, usage: Usage, kinds: Collection[str], redactions: UrlRedactions | None
    ) -> Ending:
        root, model, backend = trace.spans[0], None, self._backend
        for span in trace.spans:
            if span.kind == "model":
                model = span.name
        figures = Figures(
            root.status,
            model,
            sum([KIND_BITS[kind] for kind in kinds]),
            root.seconds,
            usage.input_tokens,
            usage.output_tokens,
            None if usage.cost is None else round(usage.cost * 10**9),
        )
        data = dump_trace(trace) if self._enabled else None
        if data and redactions:
            data = redactions.replaced(data)
        most = backend.limits.memory_traces if backend.in_memory else None
        return Ending(figures, trace.id, trace.request_id, data, most)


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
        self.backend = StorageBackend(
            url, database, storage_options, encryption_key, url_signer, limits
        )
        self.limits = self.backend.limits
        self.traces = Traces(self.backend, traces)
        self.sinks = sinks
        self._queues = LeaseQueues()
        self._logs = _Logs(self.backend)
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
        namespace = Namespace(checked_name(user, "user id"), checked_name(id, "session id"))
        if isinstance(library, str):
            library = self.library(library)
        elif library and (library.backend is not self.backend or library.namespace.name):
            raise ConfigurationError(
                "library= takes an owner's name, or this store's library(owner)."
            )
        return Session(self, namespace, library)

    def library(self, owner: str) -> AssetRegistry:
        """A user's or a team's assets, which outlive sessions. Their keys start with `asset_`."""
        return registry_in(self.backend, Namespace(checked_name(owner, "library owner"), ""))

    async def delete_user(self, user: str) -> Erasure:
        """Erase a user's sessions, library and traces. An SQLite file is then rewritten, which
        takes time in proportion to its size."""
        return await self.backend.erase_owner(owner_id(checked_name(user, "user id")))

    async def aclose(self) -> None:
        await self.backend.db.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _expire_if_due(self) -> None:
        """Now and then a turn clears away a little of what has lapsed, so no scheduler is needed."""
        if time.monotonic() > self._next_expiry:
            from multimodal_kit.sessions.maintenance import Swept, expire

            self._next_expiry = time.monotonic() + _EXPIRY_INTERVAL
            with suppress(StorageError):  # this turn went well, and a later one will try again
                if await expire(self.backend, Swept(), _EXPIRY_BATCH):
                    self._next_expiry = 0


class _Logs:
    """One reading of each log that is in use or was lately."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = weakref.proxy(backend)  # it holds this in turn
        self._in_use = weakref.WeakValueDictionary[str, Log]()
        self._recent = Cache[str, Log](backend.limits.cached_sessions)
        backend.on_erasure.append(self._forget)

    def of(self, namespace: Namespace) -> Log:
        log = self._in_use.get(namespace.id) or self._in_use.setdefault(
            namespace.id, Log(self._backend, namespace)
        )
        self._recent.put(namespace.id, log)
        return log

    def _forget(self, erased: erasure.Erased) -> None:
        for namespace in erased.namespaces:
            if log := self._in_use.get(namespace):
                log.forget()
