"""A store's traces."""

import builtins
from collections.abc import Collection
from typing import TYPE_CHECKING, Unpack

from multimodal_kit.assets import Vault
from multimodal_kit.assets.loans import Loans
from multimodal_kit.storage import trace_rows, turn_rows
from multimodal_kit.storage.spaces import owner_id
from multimodal_kit.storage.trace_rows import KIND_BITS, Ending, Figures
from multimodal_kit.tracing import Trace, dump_trace, load_trace
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.sessions.session import Session
    from multimodal_kit.sessions.summaries import Page, TraceSummary
    from multimodal_kit.storage.listing import Filters


class Traces:
    def __init__(self, vault: Vault, enabled: bool) -> None:
        self._vault, self._enabled = vault, enabled

    async def get(self, trace_id: str, *, user: str | None = None) -> Trace | None:
        """With `user`, another user's trace is not found."""
        if not (trace_id.isascii() and trace_id.isalnum()):
            return None
        owner = None if user is None else owner_id(user)
        data = await self._vault.db.read(trace_rows.find, trace_id, owner)
        return load_trace(data) if data else None

    async def list(
        self, *, session: "Session | None" = None, limit: int = 50, **filters: "Unpack[Filters]"
    ) -> builtins.list[Trace]:
        """Whole traces, the last to end first."""
        from multimodal_kit.sessions.summaries import checked_limit
        from multimodal_kit.storage.listing import whole_traces

        space = session.space.id if session else None
        rows = await self._vault.db.read(whole_traces, space, filters, checked_limit(limit))
        return [load_trace(row[-1]) for row in rows]

    async def summaries(
        self, *, session: "Session | None" = None, limit: int = 50, **filters: "Unpack[Filters]"
    ) -> "Page[TraceSummary]":
        """A page of traces' figures, the last to end first. No trace is read for it."""
        from multimodal_kit.sessions.summaries import trace_page

        return await trace_page(
            self._vault.db, session.space.id if session else None, filters, limit
        )

    async def save(self, session: "Session", trace: Trace) -> None:
        """Keep a finished trace that is not a turn's, unless its session does not exist."""
        usage, library = trace.spans[0].attributes.get("usage"), session.assets.library
        ending = self._ending(trace, usage if isinstance(usage, Usage) else Usage.zero(), (), None)
        await self._vault.db.write(
            turn_rows.record_aside, session.space, library.space.id if library else None, ending
        )

    def _ending(
        self, trace: Trace, usage: Usage, kinds: Collection[str], loans: Loans | None
    ) -> Ending:
        root, model, vault = trace.spans[0], None, self._vault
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
        if data and loans:
            data = loans.replaced(data)
        most = vault.limits.memory_traces if vault.in_memory else None
        return Ending(figures, trace.id, trace.request_id, data, most)
