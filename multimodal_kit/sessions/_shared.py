"""What all the sessions of one store share: its storage, its traces and its caches.

`Store` adds the public methods that hand out sessions. They are apart so that a session and its
turns can use the store without importing the module that makes them.
"""

import builtins
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Protocol, Unpack

from multimodal_kit.assets import AssetRegistry, Erasure, StorageBackend
from multimodal_kit.assets.redactions import UrlRedactions
from multimodal_kit.assets.registry import registry_in
from multimodal_kit.sessions._expiry import GradualExpiry
from multimodal_kit.sessions._lease import LeaseQueues
from multimodal_kit.sessions.log import LogCache
from multimodal_kit.storage import Namespace, erasure, session_sql, trace_sql
from multimodal_kit.storage.namespaces import checked_name, helpers_of, owner_id
from multimodal_kit.storage.trace_sql import KIND_BITS, Ending, Figures, Filters
from multimodal_kit.tracing import SpanSink, Trace, current_span, dump_trace, load_trace
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.sessions.listing import Page, TraceSummary


class SessionLike(Protocol):
    """A `Session`, as far as traces care."""

    namespace: Namespace
    assets: AssetRegistry


class SharedStore:
    """The type of `session.store`, which is always a `Store`."""

    def __init__(self, backend: StorageBackend, traces: bool, sinks: Sequence[SpanSink]) -> None:
        self.backend, self.limits = backend, backend.limits
        self.traces, self.sinks = Traces(backend, traces), sinks
        self.lease_queues = LeaseQueues()
        self.logs = LogCache(backend)
        self.expiry = GradualExpiry(backend)

    def library(self, owner: str) -> AssetRegistry:
        """A user's or a team's assets, which outlive sessions. Their keys start with `asset_`."""
        return registry_in(self.backend, Namespace(checked_name(owner, "library owner"), ""))


class Traces:
    """A store's traces. Get it as `store.traces`."""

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
        self, *, session: SessionLike | None = None, limit: int = 50, **filters: Unpack[Filters]
    ) -> builtins.list[Trace]:
        """Whole traces, the last to end first."""
        from multimodal_kit.sessions.listing import checked_limit

        namespace = session.namespace.id if session else None
        rows = await self._backend.db.read(
            trace_sql.whole_traces, namespace, filters, checked_limit(limit)
        )
        return [load_trace(row[-1]) for row in rows]

    async def summaries(
        self, *, session: SessionLike | None = None, limit: int = 50, **filters: Unpack[Filters]
    ) -> "Page[TraceSummary]":
        """A page of traces' figures, the last to end first. No trace is read for it."""
        from multimodal_kit.sessions.listing import trace_page

        return await trace_page(
            self._backend.db, session.namespace.id if session else None, filters, limit
        )

    async def save(self, session: SessionLike, trace: Trace) -> None:
        """Keep a finished trace that is not a turn's, unless its session does not exist."""
        usage, library = trace.spans[0].attributes.get("usage"), session.assets.library
        ending = self.ending(trace, usage if isinstance(usage, Usage) else Usage.zero(), (), None)
        await self._backend.db.write(
            session_sql.record_aside,
            session.namespace,
            library.namespace.id if library else None,
            ending,
        )

    def ending(
        self,
        trace: Trace,
        usage: Usage,
        kinds: Collection[str],
        redactions: UrlRedactions | None,
        entries: range = range(0),
        waits: bool = False,
    ) -> Ending:
        """A finished trace as it is stored, with the figures that listings show.

        Its turn wrote the log's `entries`, and `waits` if it left calls pending.
        """
        root, model, backend = trace.spans[0], None, self._backend
        for span in trace.spans:
            if span.kind == "model":
                model = span.name
        figures = Figures(
            root.status,
            model,
            sum([KIND_BITS[kind] for kind in kinds]),
            root.seconds,
            _figure(usage.input_tokens),
            _figure(usage.output_tokens),
            _figure(None if usage.cost is None else usage.cost * 10**9),
        )
        data = dump_trace(trace) if self._enabled else None
        if data and redactions:
            data = redactions.replaced(data)
        most = backend.limits.memory_traces if backend.in_memory else None
        flags = trace_sql.flags_of(trace) | waits * trace_sql.FLAG_BITS["waiting"]
        models = trace_sql.models_of(trace)
        return Ending(figures, flags, models, entries, trace.id, trace.request_id, data, most)


def _figure(value: int | Decimal | None) -> int | None:
    """An absurd one counts as unknown, since it or a sum of it would overflow its column."""
    return round(value) if value is not None and -(10**15) < value < 10**15 else None


# The runs and jobs that a turn starts hold its words and files, in sessions of their own. Their names
# begin with the caller's id and turn, so that they can be erased with either.

_ANY_TURN = "any"


def helper_prefix(*, outlasts_turn: bool = False) -> str:
    """How the name of a session that is made now must begin. It is empty outside a turn."""
    if not ((span := current_span.get()) and span.trace.user):
        return ""
    caller = Namespace(span.trace.user, span.trace.session_id or "")
    return f"{caller.id}-{_ANY_TURN if outlasts_turn else span.trace.id}-"


async def helper_sessions(
    backend: StorageBackend, caller: Namespace, turns: Collection[str] | None = None
) -> list[Namespace]:
    """Those that these turns of a session started, or all its turns, and those that they started."""
    owner, by_caller = helpers_of(caller.owner), dict[str, list[str]]()
    for name in await backend.db.read(trace_sql.names_of, owner_id(owner)):
        by_caller.setdefault(name.partition("-")[0], []).append(name)
    found = [
        Namespace(owner, name)
        for name in by_caller.get(caller.id, ())
        if turns is None or name.split("-")[1] in (_ANY_TURN, *turns)
    ]
    for helper in found:  # the list grows meanwhile
        found += (Namespace(owner, name) for name in by_caller.get(helper.id, ()))
    return found


async def erase_helpers(
    backend: StorageBackend, caller: Namespace, turns: Collection[str] | None = None
) -> list[Erasure]:
    """The last to start go first, so that a second try still finds what a failure has left."""
    helpers = reversed(await helper_sessions(backend, caller, turns))
    return [await backend.erase(erasure.erase_namespace, helper.id) for helper in helpers]


def added_up(*done: Erasure) -> Erasure:
    """`pending` covers the whole store, so the last erasure's is the one that holds."""
    forks = [fork for each in done for fork in each.forks]
    return Erasure(sum(each.assets for each in done), done[-1].pending, forks)
